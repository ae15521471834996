"""`pool distill`: a teacher model answers questions, and the answers become demos."""

from collections import Counter
from itertools import islice
from typing import Annotated

import typer
from typer import Argument, Option

from untuned.cli.options import JsonFlag
from untuned.cli.output import note, one_line, show, show_json


def distill(
    name: Annotated[str, Argument(metavar="NAME", help="The pool to make or add to.")],
    questions: Annotated[
        str,
        Argument(
            metavar="QUESTIONS",
            help="Anything that `pool add` reads, or plain text with a question on each line.",
        ),
    ],
    url: Annotated[str, Option("--teacher-url", "--url", help="An OpenAI-compatible chat server.")],
    model: Annotated[str, Option("--teacher-model", "--model", help="The model's name there.")],
    key_variable: Annotated[
        str | None,
        Option("--teacher-key-env", help="The environment variable that holds its key."),
    ] = None,
    system: Annotated[
        str | None, Option(help="Instructions for the teacher, such as a style.")
    ] = None,
    temperature: Annotated[float, Option(help="The teacher's temperature.")] = 0.7,
    max_tokens: Annotated[int, Option(help="Longer answers are left out.")] = 1000,
    seed: Annotated[int | None, Option(help="Passed on to the teacher.")] = None,
    concurrency: Annotated[int, Option(min=1, max=1024, help="Requests at once.")] = 8,
    limit: Annotated[int | None, Option(min=1, help="Take only the first questions.")] = None,
    question_column: Annotated[str | None, Option(help="The column of questions.")] = None,
    language: Annotated[
        str | None, Option(help="Keep only rows in these languages, such as en,de.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Have a teacher model answer questions, and add them to a pool. Run it again to resume."""
    from untuned.curate import distill as curate
    from untuned.pool import Pool
    from untuned.pool.readers import read_questions

    teacher = curate.Teacher(url, model, system, temperature, max_tokens, seed, key_variable)
    skipped: Counter[str] = Counter()
    read = read_questions(
        questions, question_column=question_column, language=language, skipped=skipped
    )
    texts = [question.text for question in islice(read, limit)]
    result = curate.distill(Pool(name), texts, teacher, concurrency=concurrency)

    skipped += result.left_out
    cut_off, failed = result.left_out[curate.CUT_OFF], len(result.failures)
    if as_json:
        show_json(
            {
                "pool": name,
                "added": result.added,
                "duplicates": result.duplicates,
                "skipped": skipped.total(),
                "reasons": skipped,
                "cut_off": cut_off,
                "failed": failed,
                "asked": result.asked,
                "journal": str(result.journal),
            }
        )
    else:
        show(
            f"Added {result.added:,} to '{name}'; {result.duplicates:,} duplicates, "
            f"{skipped.total():,} skipped, {failed:,} failed. "
            f"The teacher gave {result.asked:,} new answers."
        )
        for reason, count in skipped.most_common():
            show(f"  {count:,} skipped: {reason}")
    if cut_off:
        note(f"To ask again for those cut off, raise --max-tokens above {max_tokens}.")
    if failed:
        question, error = next(iter(result.failures.items()))
        note(f"Error: no answer to {failed:,}, such as {one_line(question, 60)!r}. {error}")
        note("Run the same command to ask for only those again.")
        raise typer.Exit(1)
