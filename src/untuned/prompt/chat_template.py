"""The method `chat-template`: a fine-tuned model's own prompt format, with no demos."""

import json
import re
import uuid
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import cache, lru_cache
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from untuned.errors import InputError, ModelError, UntunedError
from untuned.prompt.conversation import Conversation
from untuned.prompt.packing import REPLY_FLOOR, reply_room
from untuned.records import Prompt
from untuned.tokenizer import Tokenizer

# Marks a control string as the user's. No message can hold it, as it is not valid Unicode.
_TYPED = "\udfff"


def chat_template_prompt(
    chat: Conversation, tokenizer: Tokenizer, context: int, max_tokens: int
) -> Prompt:
    """The conversation in the model's own format, less the oldest turns that do not fit."""
    chat_format = _format_of(tokenizer)

    @cache
    def without(turns: int) -> tuple[str, tuple[int, ...]]:
        return chat_format.write(replace(chat, turns=chat.turns[turns:]))

    def fits(dropped: int) -> bool:
        return len(without(dropped)[1]) <= context - min(max_tokens, REPLY_FLOOR)

    dropped = bisect_left(range(len(chat.turns)), True, key=fits)
    text, ids = without(dropped)
    return Prompt(text, ids, reply_room(len(ids), context, max_tokens), dropped_turns=dropped)


class _ChatFormat:
    """A model's template, and a tokenizer that obeys only the template's control tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not (source := tokenizer.chat_template):
            raise ModelError(
                "This model has no chat template, as is usual for a base model. Use another "
                "--method, or give a fine-tuned model."
            )
        self._source = source
        self._bos = tokenizer.bos
        self._bos_text = "".join(map(tokenizer.backend.id_to_token, tokenizer.bos))
        self._specials = {
            name: tokenizer.special(name)
            for name, token in tokenizer.config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        if tokenizer.bos:
            self._specials.setdefault("bos_token", self._bos_text)

        # Encoding the text between control tokens piece by piece would change SentencePiece's
        # spaces. So a copy of the tokenizer spells out every control string, and reads a name
        # that no user can guess in place of each.
        described = json.loads(tokenizer.backend.to_str())
        controls = [
            token
            for token in described["added_tokens"]
            if token["special"] or (token["content"].strip() and token["content"] in source)
        ]
        for token in controls:
            token["special"] = True
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(described))
        self._backend.encode_special_tokens = True
        self._aliases = {token["content"]: f"<{uuid.uuid4()}>" for token in controls}
        aliases = [
            tokenizers.AddedToken(alias, lstrip=t["lstrip"], rstrip=t["rstrip"], normalized=False)
            for alias, t in zip(self._aliases.values(), controls, strict=True)
        ]
        self._backend.add_tokens(aliases)
        self._real_ids = {
            self._backend.token_to_id(alias): tokenizer.backend.token_to_id(content)
            for content, alias in self._aliases.items()
        }
        longest_first = sorted(self._aliases, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def write(self, chat: Conversation) -> tuple[str, tuple[int, ...]]:
        """The prompt's text, with no BOS, and its ids, with one if the model expects it."""
        marked = self._render(chat)

        def alias(found: re.Match[str]) -> str:
            typed = marked.endswith(_TYPED, 0, found.start())
            return found[0] if typed else self._aliases[found[0]]

        aliased = self._control.sub(alias, marked).replace(_TYPED, "")
        (encoding,) = self._backend.encode_batch_fast([aliased], add_special_tokens=False)
        ids = tuple(self._real_ids.get(token, token) for token in encoding.ids)
        text = marked.removeprefix(self._bos_text).replace(_TYPED, "")
        return text, ids if ids[:1] == self._bos else self._bos + ids

    def _render(self, chat: Conversation) -> str:
        spoken = [("system", chat.system)] if chat.system else []
        for question, answer in chat.turns:
            spoken += [("user", question), ("assistant", answer)]
        messages = [
            {"role": role, "content": self._control.sub(_TYPED + r"\g<0>", content)}
            for role, content in [*spoken, ("user", chat.question)]
        ]
        try:
            return _compile(self._source).render(
                self._specials,
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
            )
        except UntunedError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ModelError(
                f"The model's chat template fails ({error}). Repair it, or use another --method."
            ) from error


_format_of: Callable[[Tokenizer], _ChatFormat] = lru_cache(maxsize=2)(_ChatFormat)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only shows its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(maxsize=2)
def _compile(source: str) -> jinja2.Template:
    """Compile with the settings and functions that transformers gives to templates."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise InputError(
        f"The model's chat template refuses this conversation: {reason.rstrip('.')}. "
        "Change the messages or --system, or use another --method."
    )
