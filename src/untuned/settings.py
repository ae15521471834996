"""Every option of an `Assistant`: its default, its meaning and its bounds."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from untuned.errors import InputError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B"
DEFAULT_RETRIEVER = "sentence-transformers/all-MiniLM-L6-v2"
METHOD_NAMES = ("fast", "paper", "static", "random", "zero-shot", "chat-template")
LOCAL_ENGINES = ("onnx", "torch")
REMOTE_ENGINES = ("vllm", "sglang", "llama-server", "ollama", "openai")
MAX_SAMPLES = 128


def _option(
    default: Any,
    meaning: str,
    *,
    kind: type = str,
    many: bool = False,
    choices: Sequence[str] = (),
    bounds: tuple[float, float] = (0, math.inf),
    per_request: bool = False,
) -> Any:
    rules = {"kind": kind, "many": many, "choices": choices, "bounds": bounds}
    return field(default=default, metadata={"help": meaning, "per_request": per_request, **rules})


def _request_option(default: Any, meaning: str, **rules: Any) -> Any:
    return _option(default, meaning, per_request=True, **rules)


@dataclass(frozen=True, slots=True)
class Settings:
    """The options shared by the library, the CLI and the config file."""

    model: str = _option(DEFAULT_MODEL, "Hub name or folder of a base model.")
    revision: str | None = _option(None, "Branch, tag or commit of a hub model.")
    tokenizer: str | None = _option(None, "Hub name or folder of the tokenizer, if not the model.")
    pool: tuple[str, ...] = _option(
        ("starter",), "Pool name or data file. Repeat it to combine pools.", many=True
    )
    retriever: str = _option(DEFAULT_RETRIEVER, "Embedding model (hub name or folder), or bm25.")
    method: str = _request_option("fast", "How demos are chosen.", choices=METHOD_NAMES)
    system: str | None = _request_option(None, "Instructions for the whole conversation.")
    template: str | None = _request_option(
        None, "'default', 'paper', or text such as 'Q: {question}\\nA: {answer}'."
    )
    head_tokens: int | None = _request_option(None, "Budget for the fixed demos.", kind=int)
    tail_tokens: int | None = _request_option(None, "Budget for the retrieved demos.", kind=int)
    demo_tokens: int | None = _request_option(None, "Skip demos longer than this.", kind=int)
    seed: int | None = _request_option(
        None, "Makes sampling repeatable.", kind=int, bounds=(-(2**63), 2**64 - 1)
    )
    temperature: float | None = _request_option(
        None,
        "0 always takes the likeliest token. By default 0.5 for fast and static, else 0.7.",
        kind=float,
        bounds=(0, 100),
    )
    top_p: float = _request_option(
        1.0, "Draw only from this share of the probability.", kind=float, bounds=(0, 1)
    )
    max_tokens: int = _request_option(1000, "Longest reply.", kind=int, bounds=(1, math.inf))
    stop: tuple[str, ...] = _request_option((), "More text that ends a reply.", many=True)
    context: int | None = _option(
        None, "Context length in tokens, if not the model's.", kind=int, bounds=(2, math.inf)
    )
    engine: str | None = _option(
        None,
        "What runs the model. By default a GPU if there is one, else onnx, else torch.",
        choices=LOCAL_ENGINES + REMOTE_ENGINES,
    )
    device: str | None = _option(None, "cpu, cuda, cuda:N, mps, or auto for every GPU.")
    precision: str | None = _option(
        None,
        "Weights: int8 or int4 on onnx, the others on torch.",
        choices=("int8", "int4", "float32", "bfloat16", "float16"),
    )
    url: str | None = _option(None, "Address of the server, for a remote engine.")
    concurrency: int | None = _option(
        None, "Most replies written at once; others wait.", kind=int, bounds=(1, 4096)
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is None:
                value = option.default
            elif option.metadata["many"]:
                values = value if isinstance(value, list | tuple) else [value]
                value = tuple(_checked(option.name, one, option.metadata) for one in values)
            else:
                value = _checked(option.name, value, option.metadata)
            object.__setattr__(self, option.name, value)

    @classmethod
    def of(cls, **options: Any) -> "Settings":
        """Settings from keywords, with a clear error for a name that is not an option."""
        _refuse_others(options, [option.name for option in fields(cls)], "an option")
        return cls(**options)

    def for_request(self, **overrides: Any) -> "Settings":
        """A copy with one request's changes. None leaves a value as it is."""
        names = [option.name for option in fields(self) if option.metadata["per_request"]]
        _refuse_others(overrides, names, "an option that one request can change")
        given = {name: value for name, value in overrides.items() if value is not None}
        return replace(self, **given) if given else self

    @property
    def is_remote(self) -> bool:
        return self.engine in REMOTE_ENGINES or (self.engine is None and self.url is not None)


def _refuse_others(given: dict[str, Any], names: list[str], what: str) -> None:
    for name in given:
        if name not in names:
            raise InputError(f"'{name}' is not {what}. Use one of: {', '.join(names)}.")


def _checked(name: str, value: Any, rules: Any) -> Any:
    kind = rules["kind"]
    if kind is str:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(value, str):
            raise InputError(f"{name} must be text, not {value!r}.")
        if rules["choices"] and (value := value.lower()) not in rules["choices"]:
            raise InputError(f"Unknown {name} '{value}'. Use {', '.join(rules['choices'])}.")
        return value
    low, high = rules["bounds"]
    is_number = isinstance(value, int | kind) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        what = "a whole number" if kind is int else "a number"
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be {what} {span}, not {value!r}.")
    return kind(value)
