"""Lays out comparisons as a report, one part for each baseline and judge."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal

from untuned.evals.answers import Answer, QuestionKey, question_key
from untuned.evals.judging import length
from untuned.evals.judging.pairs import Comparison, Outcome, Pair, Verdict
from untuned.evals.judging.summary import Summary, summarize
from untuned.evals.render import Cell, Chart, Column, Document, Exhibit, Gallery, Shown, Table
from untuned.records import Demo

EXAMPLES = 1000
_VERSION = 1
_RATES = ("win_rate", "win_or_draw_rate", "order_flip_rate", "length_controlled_win_rate")
_ORIGINS = {
    "untuned": "judged by {}",
    "paper": "recomputed from the paper's verdicts",
    "alpaca_eval": "recomputed from AlpacaEval's annotations",
}
_TONES: dict[Outcome, Literal["good", "bad"]] = {"win": "good", "loss": "bad"}
_REASONS_SHOWN = 3
_COUNTING = (
    "Counts are of answer pairs. Rates are of the scored pairs, with 95% intervals clustered by "
    "question. A pair whose two orders disagree is an order flip, and counts as a draw."
)
_WEIGHTED = (
    "As on AlpacaEval's leaderboard, the win rate here is the mean probability that the judge "
    "prefers the candidate, not the share of wins."
)


def build_report(comparisons: Sequence[Comparison], examples: int = EXAMPLES) -> Document:
    """`examples` is how many questions of each file are shown with their answers."""
    summaries = [summarize(comparison) for comparison in comparisons]
    parts: dict[str, list[Summary]] = {}
    for summary in summaries:
        of = summary.comparison
        heading = f"{of.baseline}, {_ORIGINS[of.source].format(of.judge)}"
        parts.setdefault(heading, []).append(summary)
    tables, charts, galleries = [], [], []
    for heading, members in parts.items():
        named = _named(members)
        tables += [_results(heading, named), _lengths(heading, named)]
        points = [(name, summary.win_rate) for name, summary in named]
        charts.append(Chart(f"Win rate (%) against {heading}", points, span=(0, 100), mark=50))
        galleries += [_gallery(name, summary.comparison, examples) for name, summary in named]
    reports = [summary_json(summary) for summary in summaries]
    data = {"version": _VERSION} | (reports[0] if len(reports) == 1 else {"reports": reports})
    shown = [gallery for gallery in galleries if gallery.exhibits]
    return Document("Pairwise evaluation", tables, data, [_COUNTING, length.METHOD], charts, shown)


def summary_json(summary: Summary) -> dict[str, Any]:
    of = summary.comparison
    data: dict[str, Any] = {"file": of.file, "source": of.source, "judge": of.judge}
    data |= {"candidate": of.candidate, "baseline": of.baseline}
    data |= {"questions": summary.win_rate.questions, "pairs": len(of.pairs)}
    for name in ("wins", "draws", "losses", "unscored", "unscored_reasons"):
        data[name] = getattr(summary, name)
    for name in _RATES:
        estimate = getattr(summary, name)
        data[name] = estimate and estimate.value
        data[f"{name}_interval"] = estimate and [estimate.low, estimate.high]
    data["standard_error"] = summary.win_rate.standard_error
    data["length_extrapolated"] = summary.length_extrapolated
    data["length_control_method"] = length.METHOD
    for prefix, side in (("", summary.candidate), ("baseline_", summary.baseline)):
        data |= {f"{prefix}mean_{name}": value for name, value in asdict(side).items()}
    return data


_Named = Sequence[tuple[str, Summary]]


def _named(summaries: Sequence[Summary]) -> _Named:
    uses = Counter(summary.comparison.candidate for summary in summaries)
    return [
        (of.candidate if uses[of.candidate] == 1 else of.file, summary)
        for summary in summaries
        for of in [summary.comparison]
    ]


def _results(heading: str, named: _Named) -> Table:
    weighted = named[0][1].comparison.source == "alpaca_eval"
    columns = [
        *map(Column, ("Candidate", "Wins", "Draws", "Losses", "Unscored")),
        Column("Win rate %", digits=3 if weighted else 1),
        Column("Win or draw %"),
        Column("Order flips %"),
    ]
    rows: list[list[Cell]] = [
        [name, s.wins, s.draws, s.losses, s.unscored, s.win_rate, s.win_or_draw_rate, flips]
        for name, s in named
        for flips in [s.order_flip_rate]
    ]
    notes = [
        f"{name}, {count:,} unscored: {reason}"
        for name, summary in named
        for reason, count in list(summary.unscored_reasons.items())[:_REASONS_SHOWN]
    ]
    return Table(f"Against {heading}", columns, rows, notes + [_WEIGHTED] * weighted)


def _lengths(heading: str, named: _Named) -> Table:
    columns = [
        Column("Candidate"),
        Column("Demos per prompt"),
        Column("Characters", digits=0),
        Column("Baseline's", digits=0),
        Column("Length-controlled win rate %"),
    ]
    rows: list[list[Cell]] = [
        [name, s.candidate.demos, s.candidate.characters, s.baseline.characters, controlled]
        for name, s in named
        for controlled in [s.length_controlled_win_rate]
    ]
    notes = [
        f"{name}: the same side is longer in every pair, so the controlled rate is extrapolated."
        for name, summary in named
        if summary.length_extrapolated
    ]
    return Table(f"Mean lengths against {heading}", columns, rows, notes)


def _gallery(name: str, comparison: Comparison, examples: int) -> Gallery:
    grouped: dict[QuestionKey, list[Pair]] = {}
    for pair in comparison.pairs:
        if pair.candidate and pair.baseline:
            grouped.setdefault(question_key(pair.turns), []).append(pair)
    exhibits = [_exhibit(pairs, comparison) for pairs in list(grouped.values())[:examples]]
    note = f"{len(exhibits):,} of {len(grouped):,} questions"
    return Gallery(f"{name} against {comparison.baseline}", exhibits, note)


def _exhibit(pairs: Sequence[Pair], of: Comparison) -> Exhibit:
    rivals: dict[Answer, list[str]] = {}
    ours = []
    for number, pair in enumerate(pairs, 1):
        rivals.setdefault(pair.baseline[-1], []).append(str(number))
        outcome, answer = pair.outcome, pair.candidate[-1]
        label = f"Sample {number}: {outcome}" if len(pairs) > 1 else outcome.capitalize()
        remarks = [_remark(verdict, of) for verdict in pair.verdicts]
        tone: Literal["good", "bad", "plain"] = _TONES.get(outcome) or "plain"
        ours.append(Shown(answer.text, label, tone, _demos(answer, of.demos), remarks))
    theirs = [
        Shown(
            answer.text,
            f"Against sample {', '.join(numbers)}" if len(rivals) > 1 else "Baseline",
            demos=_demos(answer, of.demos),
        )
        for answer, numbers in rivals.items()
    ]
    turns = pairs[0].turns
    question = turns[-1] if len(turns) == 1 else f"Turn {len(turns)}: {turns[-1]}"
    outcomes = ", ".join(pair.outcome for pair in pairs)
    return Exhibit(question, [(of.candidate, ours), (of.baseline, theirs)], outcomes)


def _remark(verdict: Verdict, of: Comparison) -> tuple[str, str]:
    if verdict.scores is None:
        return f"No scores. {verdict.problem}", verdict.text or ""
    ours, theirs = verdict.scores
    if of.source == "alpaca_eval":
        return f"Preferred with probability {ours:.3f}", ""
    place = "first" if verdict.candidate_first else "second"
    return f"Shown {place}: scored {ours:g} against {theirs:g}", verdict.text or ""


def _demos(answer: Answer, demos: Mapping[str, Demo]) -> list[Demo]:
    return [demos[name] for name in answer.demo_ids or () if name in demos]
