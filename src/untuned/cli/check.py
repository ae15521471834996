"""`pool check`: what is wrong with a pool, and which demos to look at."""

from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from untuned.cli.options import JsonFlag, Options, with_options
from untuned.cli.output import one_line, show, show_json
from untuned.errors import InputError
from untuned.settings import Settings

if TYPE_CHECKING:
    from untuned.curate.check import Finding

# For each kind of finding: its heading, its detail's name in JSON, and its detail as text.
_KINDS = {
    "near_duplicates": ("Near-duplicates", "duplicate_of", "like {}"),
    "too_long": ("Too long to be used", "tokens", "{} tokens"),
    "markers": ("With a marker of the template", "marker", "has {!r}"),
    "overlap": ("In the evaluation set", "evaluation_question", ""),
    "near_overlap": ("Nearly in the evaluation set", "evaluation_question", "like {!r}"),
}
_METHOD_OPTIONS = ("method", "template", "head_tokens", "tail_tokens", "demo_tokens", "context")


@with_options("model", "revision", "tokenizer", *_METHOD_OPTIONS)
def check(
    options: Options,
    names: Annotated[list[str], Argument(metavar="NAME...", help="Pools or data files.")],
    against: Annotated[
        list[str] | None, Option(metavar="FILE", help="Evaluation questions. Repeatable.")
    ] = None,
    question_column: Annotated[str | None, Option(help="Their column.")] = None,
    similarity: Annotated[
        float, Option(help="How alike two questions must be to count as near, from 0.5 to 1.")
    ] = 0.7,
    limit: Annotated[
        int, Option(min=0, help="Findings shown of each kind. JSON has them all.")
    ] = 10,
    as_json: JsonFlag = False,
) -> None:
    """Find near-duplicates, overlong demos, template markers and overlap with a test set."""
    from untuned.curate import check as curate
    from untuned.hub import Checkpoint
    from untuned.pool import Pool
    from untuned.pool.readers import read_questions
    from untuned.prompt.methods import SHORT_CONTEXT, method_for
    from untuned.tokenizer import Tokenizer

    settings = Settings.of(**options)
    if settings.method in ("zero-shot", "chat-template"):
        raise InputError(f"The method '{settings.method}' uses no demos. Try --method fast.")
    pools = [Pool(name) for name in dict.fromkeys(names)]
    total = sum(map(len, pools))
    questions = [
        question.text
        for source in against or ()
        for question in read_questions(source, question_column=question_column)
    ]
    revision = None if settings.tokenizer else settings.revision
    tokenizer = Tokenizer(Checkpoint.open(settings.tokenizer or settings.model, revision))
    method = method_for(settings, settings.context or SHORT_CONTEXT + 1)
    report = curate.check(chain(*pools), method, tokenizer, questions, similarity)

    longest = curate.longest_usable(method)
    if as_json:
        result: dict[str, Any] = {"demos": total, "longest_usable": longest}
        if against:
            result["evaluation_questions"] = len(questions)
            result["overlapping_questions"] = report.overlapping_questions
        for kind, (_, detail, _) in _KINDS.items():
            result[kind] = [_finding_json(finding, detail) for finding in getattr(report, kind)]
        show_json(result)
        return
    show(f"Demos checked: {total:,}. The '{settings.method}' method takes up to {longest} tokens.")
    if against:
        show(
            f"Evaluation questions in the pool: {report.overlapping_questions} of {len(questions)}."
        )
    for kind, (heading, _, detail) in _KINDS.items():
        if against or "overlap" not in kind:
            _show_findings(heading, getattr(report, kind), detail, limit)


def _finding_json(finding: "Finding", detail: str) -> dict[str, Any]:
    fields = {"id": finding.id, "question": finding.question, detail: finding.detail}
    return fields | ({"similarity": round(finding.similarity, 3)} if finding.similarity else {})


def _show_findings(heading: str, findings: "list[Finding]", detail: str, limit: int) -> None:
    show(f"\n{heading}: {len(findings):,}")
    for finding in findings[:limit]:
        about = detail.format(one_line(str(finding.detail), 40))
        show(f"  {finding.id}  {one_line(finding.question, 50):50}  {about}".rstrip())
    if len(findings) > limit:
        show(f"  ...and {len(findings) - limit:,} more. Raise --limit, or use --json.")
