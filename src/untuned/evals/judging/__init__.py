"""Pairwise judging by a chat model, and reports on its verdicts."""

from untuned.evals.judging.judge import Judge, Judging
from untuned.evals.judging.pairs import Comparison, Pair
from untuned.evals.judging.report import build_report, summary_json
from untuned.evals.judging.rubric import Template
from untuned.evals.judging.summary import Summary, summarize
from untuned.evals.judging.verdicts import read_verdicts

__all__ = [
    "Comparison",
    "Judge",
    "Judging",
    "Pair",
    "Summary",
    "Template",
    "build_report",
    "read_verdicts",
    "summarize",
    "summary_json",
]
