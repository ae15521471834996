"""`judge` and `report`: two files of answers in, a win rate out."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from untuned.cli.options import JsonFlag
from untuned.cli.output import note, show, show_json
from untuned.errors import InputError


def judge(
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="The answers to rate.")],
    baseline: Annotated[str, typer.Argument(metavar="BASELINE", help="The answers to beat.")],
    judge_url: Annotated[
        str, typer.Option(envvar="UNTUNED_JUDGE_URL", help="An OpenAI-compatible server.")
    ],
    judge_model: Annotated[
        str, typer.Option(envvar="UNTUNED_JUDGE_MODEL", help="The chat model's name there.")
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The file of verdicts to start or resume.")
    ],
    judge_key_env: Annotated[
        str | None, typer.Option(help="The environment variable that holds the server's key.")
    ] = None,
    template: Annotated[
        Path | None,
        typer.Option(
            help="A text file with {question}, {answer_1} and {answer_2}, "
            "or FastChat's prompt.jsonl."
        ),
    ] = None,
    single_order: Annotated[
        bool,
        typer.Option("--single-order", help="Only show the candidate first, as the paper does."),
    ] = False,
    samples: Annotated[
        int | None, typer.Option(help="Judge only this many samples of each question.")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Judge only this many questions.")] = None,
    temperature: Annotated[float, typer.Option(help="The judge's temperature.")] = 0.2,
    max_tokens: Annotated[int, typer.Option(help="The judge's longest reply.")] = 500,
    seed: Annotated[int | None, typer.Option(help="Sent with each call.")] = None,
    concurrency: Annotated[int, typer.Option(help="Most calls at once.")] = 8,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="State the number of calls, and make none.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Have a chat model score two files of answers against each other."""
    from untuned.evals.answers import read_answers
    from untuned.evals.judging import Judge, Judging, Template, build_report
    from untuned.evals.render import render

    chosen = Judge(
        judge_url,
        judge_model,
        Template.read(template) if template else Template(),
        both_orders=not single_order,
        temperature=temperature,
        max_tokens=max_tokens,
        seed=seed,
        concurrency=concurrency,
        key_variable=judge_key_env,
    )
    ours, theirs = read_answers(candidate), read_answers(baseline)
    judging = Judging(ours, theirs, chosen, output, samples=samples, limit=limit)
    if dry_run:
        calls = judging.preview()
        if as_json:
            show_json({"pairs": len(judging.pairs), "calls": len(calls)})
        return
    document = build_report([judging.run()], examples=0)
    document = replace(document, data={**document.data, "calls": judging.calls_made})
    show(render(document, "json" if as_json else "table"), end="")


def report(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="Verdicts from judge, the paper's *_autoeval files or AlpacaEval's annotations.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", help="Write to this .html, .md, .json or .txt file."),
    ] = None,
    format: Annotated[str | None, typer.Option(help="table, json, markdown or html.")] = None,
    examples: Annotated[
        int, typer.Option(min=0, help="Most questions of each file that the HTML shows in full.")
    ] = 1000,
    as_json: JsonFlag = False,
) -> None:
    """Sum up verdicts as win rates, with intervals."""
    from untuned.evals.judging import build_report, read_verdicts
    from untuned.evals.render import format_for, render, write

    chosen = format_for(output, format)
    if as_json and not output and format and chosen != "json":
        raise InputError(f"--json and --format {format} both want stdout. Add -o FILE.")
    if output and output.resolve() in [Path(file).resolve() for file in files]:
        raise InputError(f"The report would overwrite {output}. Choose another output file.")
    comparisons = [read_verdicts(file) for file in files]
    document = build_report(comparisons, examples if chosen == "html" else 0)
    if output:
        write(document, output, chosen)
        note(f"Wrote {output}.")
    if as_json or not output:
        show(render(document, "json" if as_json else chosen), end="")
