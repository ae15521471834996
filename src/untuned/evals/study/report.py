"""One report of a study: each arm's figures, and their paired differences."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from untuned.evals import stats
from untuned.evals.answers import Answers
from untuned.evals.judging import Comparison, build_report, summarize, summary_json
from untuned.evals.questions import Key, case_key
from untuned.evals.render import Chart, Column, Document, Exhibit, Gallery, Shown, Table
from untuned.evals.score import LOSS, PROMPTS, Metric
from untuned.evals.study.plan import StudyFile
from untuned.evals.study.run import Results
from untuned.evals.study.trial import Trial
from untuned.evals.tables import INTERVALS, VERSION, Estimates, estimates, estimates_json, tables

GAIN = Metric("share_of_gain", "Share of the gain", PROMPTS, is_rate=False, digits=2)
_EXAMPLES = 100
_PAIRED = (
    "Differences are paired by question; where an interval holds 0, the study cannot tell the two "
    "arms apart. Intervals are not widened for the number of comparisons."
)


def study_report(results: Results) -> Document:
    file = results.study.file
    parts = [_set_report(file, trials) for trials in results.trials.values()]
    sets = {
        name: {**part.data, "judged": _verdicts_json(results.judged.get(name, ()))}
        for name, part in zip(results.trials, parts, strict=True)
    }
    parts += [_verdicts(f"{name}, run here", found) for name, found in results.judged.items()]
    if results.released:
        parts.append(_verdicts("Released, not run here", results.released))
    notes = [*results.failures, *results.notes, *(note for part in parts for note in part.notes)]
    title = file.title or results.study.name
    data = {"version": VERSION, "title": title, "sets": sets, "notes": results.notes}
    return Document(
        title,
        [*_arms_table(results), *(table for part in parts for table in part.tables)],
        data | {"failures": results.failures, "released": _verdicts_json(results.released)},
        list(dict.fromkeys(notes)),
        [chart for part in parts for chart in part.charts],
        [gallery for part in parts for gallery in part.galleries],
    )


def _set_report(file: StudyFile, trials: Sequence[Trial]) -> Document:
    exam = trials[0].exam
    base = next((trial for trial in trials if trial.arm == file.against), trials[0])
    rows = {trial.arm: estimates(trial.scores) for trial in trials}
    gaps = {trial.arm: _differences(trial, base) for trial in trials if trial is not base}
    notes = [INTERVALS, _PAIRED]
    for trial in trials:
        if ends := _ends_of_gain(file, trial, trials):
            none, whole = ends
            losses = [one.scores[LOSS] for one in (trial, whole, none)]
            change = stats.difference(*losses[1:])
            if change and change.value < 0:
                rows[trial.arm][GAIN] = stats.ratio_of_differences(*losses)
                notes.append(f"The gain is the fall in loss from {none.arm} to {whole.arm}.")
            else:
                notes.append(f"On {exam.name}, {whole.arm} has no gain over {none.arm} to share.")
        notes += _remarks(trial)
    data = {
        "questions": len(exam.chosen),
        "against": base.arm,
        "arms": {t.arm: _arm_json(t, rows[t.arm], gaps.get(t.arm, {})) for t in trials},
    }
    shown = tables(f"{exam.name}: {{}}", rows)
    shown += tables(f"{exam.name}: {{}}, minus {base.arm}", gaps, signed=True)
    firsts: dict[str, Metric] = {}
    for metric in (metric for found in rows.values() for metric in found):
        firsts.setdefault(metric.topic, metric)
    charts = [
        Chart(
            f"{exam.name}: {metric.topic}, {metric.label}",
            [(arm, found[metric]) for arm, found in rows.items() if metric in found],
            digits=metric.digits,
        )
        for metric in firsts.values()
    ]
    return Document(exam.name, shown, data, notes, charts, _galleries(trials))


def _differences(trial: Trial, base: Trial) -> Estimates:
    return {
        metric: metric.difference(values, base.scores[metric])
        for metric, values in trial.scores.items()
        if metric in base.scores
    }


def _ends_of_gain(file: StudyFile, trial: Trial, trials: Sequence[Trial]) -> list[Trial] | None:
    """The arms that the file names, or else this model's first zero-shot and paper arms."""
    if not (trial.settings and LOSS in trial.scores):
        return None
    found: dict[str, Trial] = {}
    for other in trials:
        if other.settings and LOSS in other.scores and other.settings.model == trial.settings.model:
            found.setdefault(other.arm if file.gain else other.settings.method, other)
    ends = file.gain or ("zero-shot", "paper")
    return [found[end] for end in ends] if all(end in found for end in ends) else None


def _remarks(trial: Trial) -> list[str]:
    if not (trial.answers and trial.settings):
        return []
    where, remarks = f"{trial.arm} on {trial.exam.name}", []
    if missing := len(trial.exam.chosen) - len(trial.answers.questions):
        remarks.append(f"{where}: {missing:,} questions could not be asked, and are left out.")
    if excluded := _excluded(trial.answers):
        remarks.append(f"{where}: {excluded:,} demos matched their question, and were left out.")
    return remarks


def _excluded(answers: Answers) -> int:
    return sum(question.excluded for question in answers.questions)


def _arm_json(trial: Trial, found: Estimates, gaps: Estimates) -> dict[str, Any]:
    return {
        "run_here": trial.settings is not None,
        "settings": trial.describe(),
        "files": {kind: str(path) for kind, path in trial.files.items()},
        "excluded_demos": trial.answers and _excluded(trial.answers),
        "scores": estimates_json(found),
        "differences": estimates_json(gaps),
    }


def _arms_table(results: Results) -> list[Table]:
    rows: dict[tuple[str, ...], list[str]] = {}
    for name, trials in results.trials.items():
        for trial in trials:
            if settings := trial.settings:
                uses_pool = settings.method not in ("zero-shot", "chat-template")
                pool = ", ".join(settings.pool) if uses_pool else "none"
                row = (trial.arm, "run here", settings.model, settings.method, pool)
            else:
                source = results.study.given_answers(trial.arm, name)
                row = (trial.arm, f"given: {source}", "", "", "")
            rows.setdefault(row, []).append(name)
    columns = list(map(Column, ("Arm", "Answers", "Model", "Method", "Pool", "Sets")))
    cells = [[*row, ", ".join(sets)] for row, sets in rows.items()]
    return [Table("Arms", columns, cells)] if cells else []


def _verdicts(origin: str, comparisons: Sequence[Comparison]) -> Document:
    report = build_report(comparisons, examples=0)
    return replace(
        report,
        tables=[replace(one, title=f"{origin}. {one.title}") for one in report.tables],
        charts=[replace(one, title=f"{origin}. {one.title}") for one in report.charts],
    )


def _verdicts_json(comparisons: Sequence[Comparison]) -> list[dict[str, Any]]:
    return [summary_json(summarize(comparison)) for comparison in comparisons]


def _galleries(trials: Sequence[Trial]) -> list[Gallery]:
    exam = trials[0].exam
    sides: dict[Key, dict[str, list[Shown]]] = {case.key: {} for case in exam.asked[:_EXAMPLES]}
    for arm, answers in ((trial.arm, trial.answers) for trial in trials if trial.answers):
        for question in answers.questions:
            if (key := case_key(question.turns, question.fields)) in sides:
                sides[key][arm] = [
                    Shown(
                        answer.text,
                        "Cut at the token limit" if answer.finish_reason == "length" else "",
                        demos=[
                            answers.demos[id] for id in answer.demo_ids or () if id in answers.demos
                        ],
                    )
                    for answer in question.samples[0]
                ]
    asked = {case.key: "\n\n".join(case.turns) for case in exam.asked}
    exhibits = [Exhibit(asked[key], list(arms.items())) for key, arms in sides.items() if arms]
    note = f"The first sample for {len(exhibits):,} of {len(exam.chosen):,} questions"
    return [Gallery(f"Answers to {exam.name}", exhibits, note)] if exhibits else []
