"""`serve`: the API and the web page."""

from typing import Annotated

import typer

from untuned.cli.options import JsonFlag, Options, with_options
from untuned.cli.output import note, show_json

app = typer.Typer(rich_markup_mode=None)


@app.command()
@with_options()
def serve(
    options: Options,
    host: Annotated[
        str,
        typer.Option(envvar="UNTUNED_HOST", help="Where to listen. Beyond loopback needs a key."),
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(envvar="UNTUNED_PORT", min=0, max=65535, help="0 takes any free port.")
    ] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(
            envvar="UNTUNED_API_KEY",
            help="The key that clients must send. Prefer the variable: other users can see flags.",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Another name this server goes by. Can be repeated.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="A site whose pages may use /v1. Can be repeated.")
    ] = None,
    queue: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Most requests in progress, running or waiting; more get a 429.  "
            "[default: 64, or twice --concurrency if that is more]",
        ),
    ] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Do not let the page change the pool.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Serve an OpenAI-compatible API and a web page."""
    from untuned.server.access import Access

    access = Access(
        host=host,
        port=port,
        api_key=api_key,
        allowed_hosts=tuple(allow_host or ()),
        allowed_origins=tuple(allow_origin or ()),
        queue=queue or max(Access().queue, 2 * options.get("concurrency", 0)),
        read_only=read_only,
    )

    from untuned.assistant import Assistant
    from untuned.server.run import Server, listen, url_of

    with listen(access) as listener, Assistant(**options) as assistant:
        assistant.load()
        if not assistant.settings.is_remote:
            # Puts the head in the cache, so that the first client does not wait for it.
            assistant.ask("Hello.", max_tokens=1, tail_tokens=0)
        url = url_of(listener)

        def announce() -> None:
            if as_json:
                show_json({"url": url, "base_url": f"{url}/v1"})
            else:
                note(f"Serving {assistant.settings.model}\n  Page: {url}\n  API:  {url}/v1")

        server = Server(assistant, access, announce)
        server.run([listener])
    if server.interrupted:
        raise typer.Exit(130)
