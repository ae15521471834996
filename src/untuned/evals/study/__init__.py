"""A study: arms to compare on sets of questions, named in one TOML file."""

from untuned.evals.study.plan import Study, read_study
from untuned.evals.study.report import study_report
from untuned.evals.study.run import run_study

__all__ = ["Study", "read_study", "run_study", "study_report"]
