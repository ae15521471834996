"""Lays out scores as tables, with one row for each file or arm."""

from collections.abc import Mapping, Sequence
from typing import Any

from untuned.evals.render import Column, Document, Table
from untuned.evals.score import HEALTH, IFEVAL, PROMPTS, REFUSALS, Metric, Scores
from untuned.evals.stats import Estimate

VERSION = 1
INTERVALS = "Brackets hold 95% intervals, clustered by question."
Estimates = dict[Metric, Estimate | None]
_WIDEST = 5
_NOTES = {
    PROMPTS: "Loss is in nats a token, on the start of each reference answer; lower is better. "
    "It compares only models that share a tokenizer.",
    HEALTH: "A clean stop comes before the token limit.",
    IFEVAL: "A prompt passes if all of its instructions do.",
    REFUSALS: "Refusals, full or partial, are told by their wording, in English only.",
}


def estimates(scores: Scores) -> Estimates:
    return {metric: metric.estimate(values) for metric, values in scores.items()}


def estimates_json(found: Estimates) -> dict[str, Any]:
    return {metric.name: estimate for metric, estimate in found.items()}


def tables(title: str, rows: Mapping[str, Estimates], *, signed: bool = False) -> list[Table]:
    """One table a topic, which `title` has a `{}` for. `signed` is for differences."""
    topics: dict[str, list[Metric]] = {}
    for metric in dict.fromkeys(metric for found in rows.values() for metric in found):
        topics.setdefault(metric.topic, []).append(metric)
    before, _, after = title.partition("{}")
    made = []
    for topic, metrics in topics.items():
        notes = [_NOTES[topic]] if topic in _NOTES and not signed else []
        for start in range(0, len(metrics), _WIDEST):
            shown = metrics[start : start + _WIDEST]
            made.append(_table(before + topic + after, shown, rows, signed, notes))
    return made


def score_report(scored: Mapping[str, Scores]) -> Document:
    """For `score`: each file's figures, with no differences."""
    rows = {name: estimates(scores) for name, scores in scored.items()}
    reports = [{"name": name} | estimates_json(found) for name, found in rows.items()]
    data = {"version": VERSION} | (reports[0] if len(reports) == 1 else {"reports": reports})
    return Document("Scores", tables("Scores: {}", rows), data, [INTERVALS])


def _table(
    title: str,
    metrics: Sequence[Metric],
    rows: Mapping[str, Estimates],
    signed: bool,
    notes: Sequence[str],
) -> Table:
    columns = [Column(metric.label, metric.digits, signed) for metric in metrics]
    cells = {name: [found.get(metric) for metric in metrics] for name, found in rows.items()}
    return Table(
        title,
        [Column("Name"), Column("Questions"), *columns],
        [[name, _questions(metrics[0], row), *row] for name, row in cells.items() if any(row)],
        notes,
    )


def _questions(metric: Metric, row: Sequence[Estimate | None]) -> int | str:
    counts = [one.questions for one in row if one]
    # Safe and unsafe questions are separate groups, so no one figure counts them all.
    return ", ".join(map(str, counts)) if metric.topic == REFUSALS else max(counts)
