"""Reads a study's file, and works out each arm's settings."""

import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from untuned.errors import InputError
from untuned.evals.measures.prompts import LOSS_TOKENS
from untuned.settings import MAX_SAMPLES, REMOTE_ENGINES, Settings

SHIPPED = Path(__file__).parent / "shipped"
PER_REQUEST = [option.name for option in fields(Settings) if option.metadata["per_request"]]
_OF_ONE_MODEL = ("revision", "tokenizer")
_MAY_BE_PATHS = ("model", "tokenizer", "retriever", "pool")

Options = Mapping[str, Any]
Count = Annotated[int, Field(ge=1)]
MeasureName = Literal["loss", "demo-tokens", "health", "ifeval", "refusal", "contains", "judge"]


class _Table(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _WithOptions(_Table):
    """A table whose other keys are fields of `Settings`."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        return {key.replace("-", "_"): value for key, value in (self.model_extra or {}).items()}


class Arm(_WithOptions):
    """Settings to run, or `answers` made elsewhere: one file, or one for each set."""

    answers: str | dict[str, str] | None = None


class QuestionSet(_WithOptions):
    """Questions, and what to measure on them."""

    questions: str | None = None
    """A file or a public set; by default the set's own name."""
    question_column: str | None = None
    sample: Count | None = None
    sample_seed: int = 0
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    measures: Annotated[list[MeasureName], Field(min_length=1)] | None = None
    arms: Annotated[list[str], Field(min_length=1)] | None = None
    loss_tokens: Count = LOSS_TOKENS
    baselines: list[str] = []
    """What the judge holds each arm against: other arms, files or public answers."""


class JudgeTable(_Table):
    url: str | None = None
    model: str | None = None
    key_env: str | None = None
    template: str | None = None
    single_order: bool = False
    samples: dict[str, Count] = {}
    """For a baseline, how many samples of each question are judged against it. All by default."""
    temperature: float = 0.2
    max_tokens: int = 500
    seed: int | None = None
    concurrency: int = 8


class StudyFile(_Table):
    version: int = 1
    title: str | None = None
    against: str | None = None
    """The arm that differences are taken from; by default each set's first."""
    gain: Annotated[list[str], Field(min_length=2, max_length=2)] | None = None
    """The arms whose losses count as none and all of the gain."""
    released: list[str] = []
    """Verdicts made elsewhere, to show apart from the study's own."""
    defaults: _WithOptions = _WithOptions()
    arms: dict[str, Arm] = {}
    sets: dict[str, QuestionSet] = {}
    judge: JudgeTable = JudgeTable()


class Study:
    """An arm's own options beat `flags`, then its set's, the file's defaults, and `saved`."""

    def __init__(self, path: Path, file: StudyFile, flags: Options, saved: Options) -> None:
        self.name, self.folder, self.file = path.stem, path.parent, file
        self._flags, self._saved = flags, saved
        try:
            self._check()
        except InputError as error:
            raise InputError(f"In {path}: {error}") from error

    def arms_of(self, set_name: str) -> list[str]:
        named = self.file.sets[set_name].arms or self.file.arms
        return [name for name in dict.fromkeys(named) if self._takes_part(name, set_name)]

    def given_answers(self, arm: str, set_name: str) -> str | None:
        answers = self.file.arms[arm].answers
        return answers.get(set_name) if isinstance(answers, dict) else answers

    def settings(self, arm: str, set_name: str) -> Settings:
        own = self._with_paths(self.file.arms[arm].options)
        shared = self._with_paths(self.file.defaults.options) | self.file.sets[set_name].options
        layers = [dict(self._saved), shared, dict(self._flags)]
        if "model" in own:
            layers = [{k: v for k, v in one.items() if k not in _OF_ONE_MODEL} for one in layers]
            # A server named outside the file runs the default model, and would answer as it.
            for outside in (layers[0], layers[2]):
                outside.pop("url", None)
                if outside.get("engine") in REMOTE_ENGINES:
                    del outside["engine"]
        return Settings.of(**(layers[0] | layers[1] | layers[2] | own))

    def _takes_part(self, arm: str, set_name: str) -> bool:
        return self.file.arms[arm].answers is None or bool(self.given_answers(arm, set_name))

    def _with_paths(self, options: Options) -> dict[str, Any]:
        """Names of things that lie beside the study's file become their paths."""

        def found(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(found, value))
            is_beside = isinstance(value, str) and value and (self.folder / value).exists()
            return str((self.folder / value).resolve()) if is_beside else value

        return {k: found(value) if k in _MAY_BE_PATHS else value for k, value in options.items()}

    def _check(self) -> None:
        file = self.file
        if not (file.arms and file.sets) and (file.arms or file.sets or not file.released):
            raise InputError("A study needs at least one [arms.NAME] and one [sets.NAME] table.")
        named = [file.against, *(file.gain or ())]
        named += [arm for one in file.sets.values() for arm in one.arms or ()]
        for name in named:
            if name is not None and name not in file.arms:
                raise InputError(f"There is no arm '{name}'. Use {', '.join(file.arms)}.")
        tables = {"defaults": file.defaults} | {f"arms.{k}": v for k, v in file.arms.items()}
        for where, table in tables.items():
            _check_options(where, table.options)
        for name, arm in file.arms.items():
            if arm.answers is not None and arm.options:
                raise InputError(f"[arms.{name}] has both answers and settings. Keep one kind.")
            if isinstance(arm.answers, dict) and (stray := arm.answers.keys() - file.sets.keys()):
                raise InputError(f"[arms.{name}] has answers for {min(stray)}, which is no set.")
        for name, one in file.sets.items():
            if stray := one.options.keys() - set(PER_REQUEST):
                known = ", ".join([*QuestionSet.model_fields, *PER_REQUEST])
                raise InputError(f"[sets.{name}] cannot hold '{min(stray)}'. Use {known}.")
            _check_options(f"sets.{name}", one.options)
            if "judge" in (one.measures or ()) and not one.baselines:
                raise InputError(f'[sets.{name}] needs baselines to judge, as in ["davinci003"].')
            if not self.arms_of(name):
                raise InputError(f"No arm takes part in [sets.{name}]. Add one, or drop the set.")


def read_study(source: str, flags: Options | None = None, saved: Options | None = None) -> Study:
    """From a TOML file, or by the name of a study that ships with untuned."""
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}
    path = Path(source) if Path(source).is_file() else shipped.get(source)
    if path is None:
        raise InputError(f"There is no study {source}. Give a TOML file, or {', '.join(shipped)}.")
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
        if table.get("version", 1) != 1:
            raise ValueError(f"its version is {table['version']}, and this untuned reads 1")
        file = StudyFile.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"In {path}, {place}: {first['msg']}. Correct or remove it.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a study that can be read: {error}.") from error
    return Study(path, file, flags or {}, saved or {})


def _check_options(where: str, options: Options) -> None:
    try:
        Settings.of(**options)
    except InputError as error:
        raise InputError(f"[{where}]: {error}") from error
