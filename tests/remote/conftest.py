import json
import shutil
from contextlib import ExitStack

import pytest
from remote.standin import StandIn
from support import SMALL_MODEL

from untuned import Assistant
from untuned.engines.remote import retry
from untuned.hub import Checkpoint
from untuned.tokenizer import Tokenizer


@pytest.fixture(autouse=True)
def no_keys_and_short_waits(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_BACKOFF", 0.01)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer(Checkpoint.open(SMALL_MODEL))


def edited_tokenizer(tokenizer, folder, name, edit):
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer.folder / file, folder / file)
    content = json.loads((folder / name).read_bytes())
    edit(content)
    (folder / name).write_text(json.dumps(content))
    return str(folder)


@pytest.fixture(scope="session")
def bos_folder(tokenizer, tmp_path_factory):
    """SmolLM2's tokenizer, set to start with a BOS as Llama's does."""

    def edit(config):
        config["add_bos_token"] = True

    return edited_tokenizer(
        tokenizer, tmp_path_factory.mktemp("bos"), "tokenizer_config.json", edit
    )


@pytest.fixture(scope="session")
def other_vocabulary(tokenizer, tmp_path_factory):
    """The hardest wrong tokenizer to notice: it splits text alike, but numbers it otherwise."""

    def edit(content):
        vocabulary = content["model"]["vocab"]
        words = [word for word, number in vocabulary.items() if number >= 256]
        vocabulary.update(zip(words, [vocabulary[word] for word in reversed(words)], strict=True))

    return edited_tokenizer(tokenizer, tmp_path_factory.mktemp("other"), "tokenizer.json", edit)


@pytest.fixture
def closing():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def serve(tokenizer, closing):
    """Starts a `StandIn` with a script."""
    return lambda *script, **options: closing(StandIn(tokenizer, *script, **options))


@pytest.fixture
def connect(closing):
    """Makes an assistant for a URL, with short prompts and replies."""
    small = {"model": SMALL_MODEL, "method": "zero-shot", "retriever": "bm25", "max_tokens": 8}
    return lambda url, **options: closing(Assistant(url=url, **small | options))
