"""Stands in for a vLLM cluster with a fixed latency and no limit on streams. It runs no model.

Usage: cluster_standin.py MODEL TOKENS FIRST_TOKEN_SECONDS TOKEN_SECONDS. It prints its port.
Written on bare sockets, so that it leaves the CPU to the client that is being measured.
"""

import asyncio
import json
import re
import sys
from contextlib import suppress

from untuned.hub import Checkpoint
from untuned.tokenizer import Tokenizer

MODEL, TOKENS = sys.argv[1], int(sys.argv[2])
FIRST_TOKEN_SECONDS, TOKEN_SECONDS = map(float, sys.argv[3:5])
tokenizer = Tokenizer(Checkpoint.open(MODEL))
streams = {"open": 0, "most": 0}


def chunk(data: str) -> bytes:
    return f"{len(data):x}\r\n{data}\r\n".encode()


def event(text: str | None, reason: str | None = None, usage: dict | None = None) -> bytes:
    choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": reason}
    fields = {"id": "cmpl-" + "0" * 32, "object": "text_completion", "created": 0, "model": MODEL}
    fields |= {"choices": [] if text is None else [choice], "usage": usage}
    return chunk(f"data: {json.dumps(fields)}\n\n")


def head(content_type: str) -> bytes:
    lines = ["HTTP/1.1 200 OK", f"Content-Type: {content_type}", "Transfer-Encoding: chunked"]
    return "\r\n".join([*lines, "", ""]).encode()


WORD, LAST_WORD = event(" word"), event(" word", "length")


async def complete(writer: asyncio.StreamWriter, body: dict) -> None:
    clock = asyncio.get_running_loop().time
    began = clock()
    streams["open"] += 1
    streams["most"] = max(streams.values())
    writer.write(head("text/event-stream"))
    for number in range(TOKENS):
        await asyncio.sleep(began + FIRST_TOKEN_SECONDS + number * TOKEN_SECONDS - clock())
        writer.write(WORD if number < TOKENS - 1 else LAST_WORD)
    streams["open"] -= 1
    usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": TOKENS}
    writer.write(event(None, usage=usage) + chunk("data: [DONE]\n\n") + chunk(""))


def look_up(path: str, body: dict) -> dict:
    if path == "/tokenize":
        return {"tokens": tokenizer.encode_plain(body["prompt"])}
    if path == "/v1/models":
        return {"data": [{"id": MODEL, "owned_by": "vllm", "max_model_len": 8192}]}
    return streams


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while request := (await reader.readuntil(b"\r\n\r\n")).decode():
            length = re.search(r"(?i)content-length: (\d+)", request)
            body = json.loads(await reader.readexactly(int(length[1]))) if length else {}
            if (path := request.split()[1]) == "/v1/completions":
                await complete(writer, body)
            else:
                reply = json.dumps(look_up(path, body))
                writer.write(head("application/json") + chunk(reply) + chunk(""))
    writer.close()


async def main() -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())
