"""Files of verdicts: ours, the paper's `*_autoeval` and AlpacaEval's annotations."""

import glob
import hashlib
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from untuned.errors import DataError
from untuned.evals.answers import (
    Answer,
    Answered,
    checked,
    demo_text_json,
    read_answers,
    short_name,
)
from untuned.evals.judging.pairs import Comparison, Pair, Verdict
from untuned.evals.judging.rubric import read_verdict
from untuned.journal import Entry, is_journal, read_journal
from untuned.pool.readers import read_records
from untuned.records import Demo

KIND = "verdicts"
NOT_JUDGED = "Not judged yet."

log = logging.getLogger("untuned")


def read_verdicts(path: str | Path) -> Comparison:
    """Read any of the three formats, told apart by their content."""
    if is_journal(path):
        return our_verdicts(path, *read_journal(path, KIND))
    records = [(f"Line {one.line} of {path}", one.value) for one in read_records(str(path))]
    fields = records[0][1] if records and isinstance(records[0][1], Mapping) else {}
    if "autoeval_text_list" in fields:
        return _paper(Path(path), [checked(_PaperRow, value, at) for at, value in records])
    if "preference" in fields:
        return _alpaca_eval(path, [checked(_Annotation, value, at) for at, value in records])
    raise DataError(
        f"{path} holds no verdicts. Give a file from `untuned judge`, one of the paper's "
        "*_autoeval files, or AlpacaEval's annotations.json."
    )


def pair_id(pair: Pair) -> str:
    """A hash of all that the judge sees, so that a verdict cannot pass to other answers."""
    texts = [answer.text for answer in (*pair.candidate, *pair.baseline)]
    return hashlib.sha256(json.dumps([pair.turns, pair.sample, texts]).encode()).hexdigest()[:16]


def pair_records(pairs: Mapping[str, Pair], demos: Mapping[str, Demo]) -> Iterator[Entry]:
    """The lines that list `pairs`. Each of `demos` goes with the first pair that used it."""
    unwritten = dict(demos)
    for name, pair in pairs.items():
        used = (*(pair.candidate[-1].demo_ids or ()), *(pair.baseline[-1].demo_ids or ()))
        new = [demo_text_json(unwritten.pop(one)) for one in used if one in unwritten]
        fields = {key: value for key, value in asdict(pair).items() if key != "verdicts"}
        yield {"type": "pair", "pair": name, **fields, "new_demos": new}


def verdict_record(name: str, verdict: Verdict) -> Entry:
    return {"type": "verdict", "pair": name, **asdict(verdict)}


def orders(both: bool) -> tuple[bool, ...]:
    """Each order to judge in, as whether the candidate comes first."""
    return (True, False) if both else (True,)


@dataclass(frozen=True, slots=True)
class _Header:
    candidate: str
    baseline: str
    judge_model: str
    both_orders: bool


@dataclass(frozen=True, slots=True)
class _Line:
    type: Literal["pair", "verdict"]
    pair: str
    new_demos: tuple[Demo, ...] = ()


def our_verdicts(path: str | Path, settings: Entry, records: Sequence[Entry]) -> Comparison:
    header = checked(_Header, settings, f"Line 1 of {path}")
    pairs: dict[str, Pair] = {}
    latest: dict[tuple[str, bool], Verdict] = {}
    demos: dict[str, Demo] = {}
    for number, record in enumerate(records, 2):
        where = f"Line {number} of {path}"
        line = checked(_Line, record, where)
        demos.update((demo.id, demo) for demo in line.new_demos)
        if line.type == "pair":
            pairs[line.pair] = checked(Pair, record, where)
        else:
            verdict = checked(Verdict, record, where)
            latest[line.pair, verdict.candidate_first] = verdict
    waiting = [Verdict(first, problem=NOT_JUDGED) for first in orders(header.both_orders)]
    judged = [
        replace(pair, verdicts=tuple(latest.get((name, v.candidate_first), v) for v in waiting))
        for name, pair in pairs.items()
    ]
    names = header.candidate, header.baseline, header.judge_model
    return Comparison(str(path), "untuned", *names, judged, demos)


@dataclass(frozen=True, slots=True)
class _PaperRow:
    autoeval_text_list: list[str | None]


def _paper(path: Path, rows: Sequence[_PaperRow]) -> Comparison:
    named = re.fullmatch(r"(.+)_vs_(.+)_autoeval", short_name(path))
    candidate, baseline = named.groups() if named else (short_name(path), "the baseline")
    ours, theirs = _beside(path, candidate), _beside(path, baseline)
    # These verdicts name no question, so rows are all there is to join on.
    aligned = len(ours) == len(theirs) == len(rows) and all(
        one.key == other.key and len(one.samples) >= len(row.autoeval_text_list)
        for one, other, row in zip(ours, theirs, rows, strict=True)
    )
    if not aligned:
        log.warning(
            f"No answers that line up with {path.name} lie beside it, so lengths are left out. "
            "For A_vs_B_autoeval, they are read from A_outputs* and B_results*."
        )
    pairs = []
    for index, row in enumerate(rows):
        for sample, text in enumerate(row.autoeval_text_list):
            verdicts = (Verdict(problem=NOT_JUDGED) if text is None else read_verdict(text),)
            if aligned:
                answers = ours[index].samples[sample], theirs[index].samples[0]
                pairs.append(Pair(ours[index].turns, sample, *answers, verdicts))
            else:
                pairs.append(Pair((f"Question {index + 1}",), sample, (), (), verdicts))
    return Comparison(str(path), "paper", candidate, baseline, None, pairs)


def _beside(path: Path, model: str) -> Sequence[Answered]:
    patterns = [f"{glob.escape(model)}_{kind}*.jsonl*" for kind in ("outputs", "results")]
    found = {short_name(one): one for pattern in patterns for one in path.parent.glob(pattern)}
    return read_answers(*found.values()).questions if len(found) == 1 else ()


@dataclass(frozen=True, slots=True)
class _Annotation:
    instruction: str
    output_1: str
    output_2: str
    preference: float | None
    generator_1: str = "output_1"
    generator_2: str = "output_2"
    annotator: Any = None


def _alpaca_eval(path: str | Path, rows: Sequence[_Annotation]) -> Comparison:
    matches = {(row.generator_2, row.generator_1) for row in rows}
    if len(matches) > 1:
        raise DataError(
            f"{path} mixes {len(matches)} pairings of models, which have no one win rate. "
            "Split it by generator_1 and generator_2."
        )
    pairs = [
        Pair((row.instruction,), 0, (Answer(row.output_2),), (Answer(row.output_1),), _shares(row))
        for row in rows
    ]
    judge = ", ".join(sorted({str(row.annotator) for row in rows if row.annotator})) or None
    return Comparison(str(path), "alpaca_eval", *matches.pop(), judge, pairs)


def _shares(row: _Annotation) -> tuple[Verdict]:
    """A preference runs from 1 (the baseline wins) to 2. Older files write a draw as 0."""
    preference = 1.5 if row.preference == 0 else row.preference
    if preference is None or not 1 <= preference <= 2:
        return (Verdict(problem="The preference is not a number from 1 to 2."),)
    return (Verdict(scores=(preference - 1, 2 - preference)),)
