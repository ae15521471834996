"""`generate`, `score` and `compare`, with `export` and `fetch`, and the commands that judge."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated

import typer

from untuned.cli import judge
from untuned.cli.options import JsonFlag, Options, with_options
from untuned.cli.output import note, show, show_json
from untuned.errors import DataError, InputError
from untuned.settings import Settings

app = typer.Typer(rich_markup_mode=None, no_args_is_help=True)

_SETS = "A file, or lima, ifeval, xstest or mt-bench."
Data = Annotated[
    Path | None,
    typer.Option(
        envvar="UNTUNED_DATA", help="A folder to look in before downloading public files."
    ),
]
Sample = Annotated[int | None, typer.Option(min=1, help="Use only this many questions, at random.")]


@app.command()
@with_options()
def generate(
    options: Options,
    questions: Annotated[str, typer.Argument(metavar="QUESTIONS", help=_SETS)],
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The file of answers to start or resume.")
    ],
    n: Annotated[int, typer.Option("-n", help="How many answers to sample for each.")] = 1,
    sample: Sample = None,
    question_column: Annotated[
        str | None, typer.Option(help="The column or field that holds the questions.")
    ] = None,
    language: Annotated[
        str | None, typer.Option(help="Keep only records that state this language.")
    ] = None,
    data: Data = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer a file of questions. Run it again to resume."""
    from untuned.assistant import Assistant
    from untuned.evals import generate as generating
    from untuned.evals.public import locate
    from untuned.evals.questions import read_cases, sample_indexes

    cases = read_cases(locate(questions, data), question_column=question_column, language=language)
    only = sample_indexes(cases, sample)
    with Assistant(**options) as assistant:
        done = generating.generate(assistant, cases, output, n, only=only, source=questions)
    if as_json:
        show_json({"output": str(output), "n": n} | asdict(done))
    else:
        show(f"{output} answers {done.answered:,} of {done.questions:,} questions, with n = {n}.")
        show(f"Demos left out because they match their question: {done.excluded_demos:,}")
    if done.skipped:
        raise DataError(f"{len(done.skipped):,} questions were skipped, for the reasons above.")


app.command()(judge.judge)
app.command()(judge.report)


@app.command()
@with_options()
def score(
    context_: typer.Context,
    options: Options,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ANSWERS]...", help="Ours, the paper's or AlpacaEval's answers."),
    ] = None,
    questions: Annotated[
        str | None, typer.Option(help=f"Labels and checks for another tool's answers. {_SETS}")
    ] = None,
    measure: Annotated[
        list[str] | None,
        typer.Option(help="health, ifeval, refusal or contains. By default all that apply."),
    ] = None,
    references: Annotated[
        str | None,
        typer.Option(help="Take the model's loss on the answers in this file, or in lima."),
    ] = None,
    loss_tokens: Annotated[
        int, typer.Option(min=1, help="How much of each reference the loss covers.")
    ] = 128,
    sample: Annotated[
        int | None, typer.Option(min=1, help="Use only this many references, at random.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="Also write a .html, .md or .json file.")
    ] = None,
    data: Data = None,
    as_json: JsonFlag = False,
) -> None:
    """Score answers without a judge, or take a model's loss on reference answers."""
    from untuned.evals import score as scoring
    from untuned.evals.answers import read_answers, short_name
    from untuned.evals.public import locate
    from untuned.evals.questions import read_cases
    from untuned.evals.render import format_for, render, write
    from untuned.evals.tables import score_report

    files = files or []
    if not references and (not files or sample or _flags(context_, options)):
        raise InputError(
            "Give files of answers to score. The model's options and --sample are for the loss, "
            "as in: untuned score --references lima --model MODEL"
        )
    format_for(output)
    _refuse_overwriting(output, [*files, questions, references])
    cases = read_cases(locate(questions, data)) if questions else None
    scored = {}
    for file in files:
        answers = read_answers(locate(file, data))
        answers = scoring.answers_to(cases, answers) if cases else answers
        name = file if short_name(file) in scored else short_name(file)
        scored[name] = scoring.score_answers(answers, measure or None)
    if references:
        settings = Settings.of(**options)
        name = f"{settings.model}, {settings.method}"
        with_answers = read_cases(locate(references, data))
        scored[name] = scoring.score_loss(settings, with_answers, sample, loss_tokens)
    document = score_report(scored)
    if output:
        write(document, output)
    show(render(document, "json" if as_json else "table"), end="")


@app.command()
@with_options()
def compare(
    context_: typer.Context,
    options: Options,
    study: Annotated[
        str, typer.Argument(metavar="STUDY", help="A TOML file, or small, paper or released.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", help="The folder to work in.  [default: STUDY-results]"),
    ] = None,
    sample: Sample = None,
    judge_url: Annotated[
        str | None, typer.Option(envvar="UNTUNED_JUDGE_URL", help="An OpenAI-compatible server.")
    ] = None,
    judge_model: Annotated[
        str | None, typer.Option(envvar="UNTUNED_JUDGE_MODEL", help="The chat model's name there.")
    ] = None,
    judge_key_env: Annotated[
        str | None, typer.Option(help="The environment variable that holds the judge's key.")
    ] = None,
    data: Data = None,
    as_json: JsonFlag = False,
) -> None:
    """Run what a study lacks, and report on its arms. Options replace the study's defaults."""
    from untuned.cli.options import saved_options
    from untuned.evals.render import render, write
    from untuned.evals.study import read_study, run_study, study_report

    plan = read_study(study, _flags(context_, options), saved_options())
    for name, value in (("url", judge_url), ("model", judge_model), ("key_env", judge_key_env)):
        if value:
            setattr(plan.file.judge, name, value)
    folder = output or Path(f"{plan.name}-results")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give -o a folder, to hold the answers and reports.")
    results = run_study(plan, folder, data=data, sample=sample)
    document = study_report(results)
    for suffix in ("html", "md", "json"):
        write(document, folder / f"report.{suffix}")
    show(render(document, "json" if as_json else "table"), end="")
    note(f"Wrote {folder / 'report.html'}, with report.md and report.json beside it.")
    if results.failures:
        raise DataError(f"The report is incomplete. {results.failures[0]}")


@app.command()
def export(
    answers: Annotated[str, typer.Argument(metavar="ANSWERS", help="A file of answers.")],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="Write to this file, not to stdout.")
    ] = None,
    sample: Annotated[int, typer.Option(help="Which sample of each question, from 1.")] = 1,
    name: Annotated[
        str | None, typer.Option(help="The generator's name.  [default: the file's]")
    ] = None,
    data: Data = None,
    as_json: JsonFlag = False,
) -> None:
    """Write answers in AlpacaEval's format, which is JSON."""
    import json

    from untuned.evals.answers import read_answers
    from untuned.evals.export import alpaca_eval
    from untuned.evals.public import locate
    from untuned.paths import replacing

    _refuse_overwriting(output, [answers])
    records = alpaca_eval(read_answers(locate(answers, data)), sample, name)
    text = json.dumps(records, indent=2)
    if output:
        with replacing(output) as scratch:
            scratch.write_text(f"{text}\n", "utf-8")
        note(f"Wrote {len(records):,} answers to {output}.")
    if as_json or not output:
        show(text)


@app.command()
def fetch(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A public file, such as lima or davinci003.")
    ],
    data: Data = None,
    as_json: JsonFlag = False,
) -> None:
    """Download a public question set or baseline, and print its path."""
    from untuned.evals import public

    path, file = public.fetch(name, data), public.catalogue()[name]
    if as_json:
        show_json({"path": str(path), "url": file.url, "sha256": file.sha256})
    else:
        show(str(path))


def _flags(context: typer.Context, options: Options) -> Options:
    """The options typed on the command line, without those from the environment or config."""
    typed = [one.name for one in fields(Settings) if context.params[one.name] not in (None, (), [])]
    return {name: options[name] for name in typed}


def _refuse_overwriting(output: Path | None, inputs: list[str | None]) -> None:
    if output and output.resolve() in [Path(one).resolve() for one in inputs if one]:
        raise InputError(f"That would overwrite {output}. Choose another output file.")
