"""Runs what a study's folder lacks, one model at a time, then judges and scores."""

import logging
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from untuned.assistant import Assistant
from untuned.errors import DataError, InputError
from untuned.evals import public
from untuned.evals.answers import Answer, Answered, Answers, read_answers
from untuned.evals.judging import Comparison, Judge, Judging, Template, read_verdicts, summarize
from untuned.evals.questions import read_cases, sample_indexes
from untuned.evals.score import MEASURES, Metric, answers_to, choose_measures, score_answers
from untuned.evals.study.plan import Study
from untuned.evals.study.trial import Exam, Trial, engine_settings
from untuned.settings import Settings

log = logging.getLogger("untuned")


@dataclass(slots=True)
class Results:
    study: Study
    trials: dict[str, list[Trial]] = field(default_factory=dict)
    """By set."""
    judged: dict[str, list[Comparison]] = field(default_factory=dict)
    """By set."""
    released: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def failures(self) -> list[str]:
        return [one for trials in self.trials.values() for t in trials for one in t.failures]


def run_study(
    study: Study, folder: Path, *, data: Path | None = None, sample: int | None = None
) -> Results:
    """`data` is a folder of public files. `sample` takes the place of each set's own."""
    run = _Run(study, folder, data)
    # Every file is read, and every name checked, before the first model loads.
    for name in study.file.sets:
        run.prepare(name, sample)
    run.results.released = [read_verdicts(run.locate(one)) for one in study.file.released]
    run.answer()
    run.judge()
    return run.results


class _Run:
    def __init__(self, study: Study, folder: Path, data: Path | None) -> None:
        self.results = Results(study)
        self._study, self._folder, self._data = study, folder, data
        self._judge = _judge_of(study)
        self._baselines: dict[tuple[str, str], Answers] = {}

    def locate(self, source: str) -> str:
        return public.locate(source, self._data, self._study.folder)

    def prepare(self, name: str, sample: int | None) -> None:
        study, exam = self._study, self._exam(name, sample)
        trials = self.results.trials[name] = []
        for arm in study.arms_of(name):
            if given := study.given_answers(arm, name):
                trials.append(Trial(arm, exam, answers=self._given(given, exam, arm)))
            else:
                trials.append(Trial(arm, exam, study.settings(arm, name)))
            trials[-1].name_files(self._folder)
        for baseline in exam.spec.baselines if "judge" in exam.measures else ():
            if baseline not in study.arms_of(name):
                self._baselines[name, baseline] = self._given(baseline, exam)

    def answer(self) -> None:
        trials = [trial for of_set in self.results.trials.values() for trial in of_set]
        by_engine: dict[Settings, list[Trial]] = {}
        for trial in trials:
            if trial.settings and trial.files:
                by_engine.setdefault(engine_settings(trial.settings), []).append(trial)
        for settings, sharing in by_engine.items():
            with Assistant(**asdict(settings)) as owner:
                for trial in sharing:
                    log.info(f"{trial.arm} on {trial.exam.name}")
                    trial.run(owner)
        for trial in trials:
            if trial.answers:
                trial.scores |= score_answers(trial.answers, trial.exam.answer_measures)

    def judge(self) -> None:
        for name, trials in self.results.trials.items():
            exam, arms = trials[0].exam, {trial.arm: trial.answers for trial in trials}
            for baseline in exam.spec.baselines if "judge" in exam.measures else ():
                theirs = arms.get(baseline) or self._baselines[name, baseline]
                for trial in trials:
                    if trial.arm != baseline:
                        self._judge_one(trial, baseline, theirs)

    def _judge_one(self, trial: Trial, baseline: str, theirs: Answers) -> None:
        assert self._judge and trial.answers
        samples = self._study.file.judge.samples.get(baseline)
        texts = [
            [(one.turns, [[a.text for a in s] for s in one.samples]) for one in side.questions]
            for side in (trial.answers, theirs)
        ]
        name = trial.file_name(self._judge.describe() | {"judge_url": None}, texts, samples)
        output = self._folder / "verdicts" / name
        compared = Judging(trial.answers, theirs, self._judge, output, samples=samples).run()
        try:
            summarize(compared)
        except DataError as error:
            trial.fail(f"has no win rate against {baseline}", error)
            return
        self.results.judged.setdefault(trial.exam.name, []).append(compared)
        wins = Metric(f"win_rate:{baseline}", f"Wins against {baseline} %", "judged")
        trial.scores[wins] = compared.values(compared.credit)

    def _exam(self, name: str, sample: int | None) -> Exam:
        spec = self._study.file.sets[name]
        source = self.locate(spec.questions or name)
        cases = read_cases(source, question_column=spec.question_column)
        chosen = sample_indexes(cases, spec.sample if sample is None else sample, spec.sample_seed)
        asked = [cases[index] for index in chosen]
        has_references = any(case.reference for case in asked)
        measures: list[str] = list(spec.measures or ())
        if not measures:
            measures = [*choose_measures(asked, None, name), "demo-tokens"]
            measures += ["loss"] * has_references + ["judge"] * bool(spec.baselines)
        if "loss" in measures and not has_references:
            raise DataError(f"The loss needs reference answers, and {name} has none. Use lima.")
        if "judge" in measures and not self._judge:
            measures = [measure for measure in measures if measure != "judge"]
            note = f"{name} was not judged. To judge it, add --judge-url and --judge-model."
            log.warning(note)
            self.results.notes.append(note)
        # A dry run, so that a broken probe or a missing extra stops the study now.
        blank = tuple(
            Answered(0, case.turns, ((Answer("a"),) * len(case.turns),), fields=case.fields)
            for case in asked
        )
        score_answers(Answers(name, blank), [one for one in measures if one in MEASURES])
        return Exam(name, spec, cases, chosen, measures)

    def _given(self, source: str, exam: Exam, name: str | None = None) -> Answers:
        answers = read_answers(self.locate(source))
        return answers_to(exam.asked, replace(answers, name=name or source))


def _judge_of(study: Study) -> Judge | None:
    table = study.file.judge
    if table.url is None:
        return None
    if table.model is None:
        raise InputError("The judge has no model. Name it with --judge-model.")
    return Judge(
        table.url,
        table.model,
        Template.read(study.folder / table.template) if table.template else Template(),
        both_orders=not table.single_order,
        key_variable=table.key_env,
        **table.model_dump(include={"temperature", "max_tokens", "seed", "concurrency"}),
    )
