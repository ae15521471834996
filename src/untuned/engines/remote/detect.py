"""Finds out what kind of server is at a URL, and what it runs."""

from untuned.engines.remote.client import Client, Json
from untuned.engines.remote.completions import KNOWN
from untuned.engines.remote.dialect import Dialect
from untuned.engines.remote.generic import Generic
from untuned.engines.remote.ollama import Ollama
from untuned.engines.remote.retry import ServerError, TransientError
from untuned.errors import InputError
from untuned.settings import Settings
from untuned.tokenizer import Tokenizer

_DIALECTS: dict[str, type[Dialect]] = {
    dialect.name: dialect for dialect in (*KNOWN.values(), Ollama, Generic)
}


async def open_dialect(client: Client, settings: Settings, tokenizer: Tokenizer) -> Dialect:
    cards = await _list_models(client, optional=settings.engine == "openai")
    found = await _kind(client, cards)
    name = settings.engine or found
    if name is None:
        raise InputError(
            f"{client.name} does not say what it is. Give --engine: one of {', '.join(_DIALECTS)}."
        )
    # Ollama's /v1/completions would wrap the prompt in a chat template.
    if found not in (None, name) and (name != "openai" or found == "ollama"):
        raise InputError(f"{client.name} is {found}, not {name}. Use --engine {found}.")
    dialect = _DIALECTS[name](client, settings, tokenizer)
    with client.expecting(f"what {name} says about its model"):
        await dialect.prepare(cards)
    return dialect


async def _list_models(client: Client, optional: bool) -> list[Json]:
    try:
        listing = await client.call(f"{client.address.api}/models")
        with client.expecting("a list of models"):
            return [card | {"id": str(card["id"])} for card in listing["data"] or ()]
    except ServerError as error:
        if optional and error.status != 401 and not isinstance(error, TransientError):
            return []
        raise


async def _kind(client: Client, cards: list[Json]) -> str | None:
    for card in cards:
        if known := KNOWN.get(str(card.get("owned_by"))):
            return known.name
    # Ollama names a model's publisher as its owner, so it is known by a route of its own.
    try:
        about = await client.call(f"{client.address.root}/api/version", retry=False)
    except ServerError:
        return None
    return Ollama.name if list(about) == ["version"] else None
