"""Answers in the format that AlpacaEval reads."""

from untuned.errors import DataError
from untuned.evals.answers import Answers


def alpaca_eval(answers: Answers, sample: int = 1, name: str | None = None) -> list[dict[str, str]]:
    """One record a question: its first turn, and the answer in `sample`, counted from 1."""
    fewest = min((len(question.samples) for question in answers.questions), default=0)
    if not 1 <= sample <= fewest:
        raise DataError(
            f"{answers.name} has no sample {sample}: it holds {fewest} for each question. "
            "Choose another, or generate more."
        )
    return [
        {
            "dataset": str(question.fields.get("dataset", "")),
            "instruction": question.fields.get("instruction", question.turns[0]),
            "output": question.samples[sample - 1][0].text,
            "generator": name or answers.name,
        }
        for question in answers.questions
    ]
