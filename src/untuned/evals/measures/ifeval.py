"""IFEval's checks, by the if-verifiable package, set up to be repeatable and need no download."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

from untuned.errors import DataError, require

_ABBREVIATIONS = "mr mrs ms dr prof st jr sr vs inc ltd co corp u.s u.k a.m p.m e.g i.e p.s p.p.s"


def followed(prompt: str, fields: Mapping[str, Any], answer: str) -> list[tuple[bool, bool]]:
    """For each of the question's instructions, whether `answer` follows it: strictly, loosely."""
    checks = require("if_verifiable.common", "eval", "IFEval")
    from if_verifiable.ifeval import INSTRUCTION_DICT

    names = fields["instruction_id_list"]
    try:
        # The library would pass over an instruction that it does not know.
        known = {name: INSTRUCTION_DICT[name] for name in names}
        with _repeatable():
            results, _ = checks.evaluate_instructions(
                answer, names, fields.get("kwargs"), prompt, known
            )
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DataError(
            f"IFEval cannot check the question {prompt[:60]!r} ({error!r}). "
            "Correct its instruction_id_list and kwargs."
        ) from error
    # An empty answer gets no results.
    passes = [(result.strict_pass, result.loose_pass) for result in results]
    return passes or [(False, False)] * len(names)


@contextmanager
def _repeatable() -> Iterator[None]:
    split = _sentence_splitter().tokenize
    checkers = "if_verifiable.ifeval"
    with (
        patch("langdetect.DetectorFactory.seed", 0),
        # Asked to count "#" or "!", a checker draws a letter to count instead.
        patch(f"{checkers}.instructions.random", random.Random(0)),
        # These two would need NLTK's trained splitter, a download from outside PyPI.
        patch(f"{checkers}.instructions_util.count_sentences", lambda text: len(split(text))),
        patch("nltk.tokenize.sent_tokenize", lambda text, language: split(text)),
    ):
        yield


@cache
def _sentence_splitter() -> Any:
    from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer

    parameters = PunktParameters()
    parameters.abbrev_types = set(_ABBREVIATIONS.split())
    return PunktSentenceTokenizer(parameters)
