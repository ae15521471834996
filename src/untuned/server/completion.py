"""Answers one chat request, whole or as server-sent events."""

import asyncio
import json
import time
import uuid
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from fastapi.responses import JSONResponse, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from untuned.assistant import Assistant
from untuned.engines.stream import Stream
from untuned.records import Prompt, Reply, demo_json
from untuned.server.chat_request import ChatRequest
from untuned.server.failures import explain
from untuned.server.places import Places

KEEP_ALIVE_SECONDS = 2.0
STALL_SECONDS = 60.0

Json = dict[str, Any]


class Completion(Response):
    """Its status is chosen late, so that a request refused while being prepared gets a 4xx."""

    def __init__(self, chat: ChatRequest, assistant: Assistant, model: str, places: Places) -> None:
        super().__init__()
        self._chat = chat
        self._assistant = assistant
        self._places = places
        self._identity = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._wants_usage = bool(chat.stream_options and chat.stream_options.include_usage)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._chat.stream:
            whole: Json = {}
            await self._places.hold(lambda: self._collect(whole), receive)
            await JSONResponse(whole)(scope, receive, send)
            return
        events = _Events(send)
        try:
            await self._places.hold(lambda: self._stream(events), receive)
        except Exception as error:
            if not events.opened or isinstance(error, ClientDisconnect):
                raise
            await events.close(json.dumps(explain(error).body()))
        else:
            await events.close("[DONE]")

    async def _prepare(self) -> Stream:
        messages = [message.model_dump() for message in self._chat.messages]
        overrides = self._chat.overrides(self._assistant.settings)
        return await asyncio.to_thread(self._assistant.stream, messages, **overrides)

    async def _collect(self, whole: Json) -> None:
        with await self._prepare() as stream:
            replies = await stream.acollect()
        choices = [
            _choice(index, reply.finish_reason, message=_said(reply.text))
            for index, reply in enumerate(replies)
        ]
        whole |= self._identity | {"object": "chat.completion", "choices": choices}
        whole |= {"usage": _usage(replies)} | self._why(stream.prompt)
        whole["untuned"] |= {"seconds": asdict(replies[0].seconds)}

    async def _stream(self, events: "_Events") -> None:
        stream = await self._prepare()
        await events.open()
        for index in range(self._chat.n or 1):
            extra = {} if index else self._why(stream.prompt)
            await events.send(self._chunk(_choice(index, None, delta=_said(""))) | extra)
        beating = asyncio.create_task(events.keep_alive())
        try:
            async with aclosing(aiter(stream)) as pieces:
                async for piece in pieces:
                    choice = _choice(piece.sample, None, delta={"content": piece})
                    await events.send(self._chunk(choice))
        finally:
            beating.cancel()
        for index, reply in enumerate(stream.replies):
            await events.send(self._chunk(_choice(index, reply.finish_reason, delta={})))
        if self._wants_usage:
            timing = {"seconds": asdict(stream.reply.seconds)}
            await events.send(self._chunk() | {"usage": _usage(stream.replies), "untuned": timing})

    def _chunk(self, *choices: Json) -> Json:
        usage = {"usage": None} if self._wants_usage else {}
        return self._identity | {"object": "chat.completion.chunk", "choices": choices} | usage

    def _why(self, prompt: Prompt) -> Json:
        details = {
            "method": self._assistant.settings.for_request(method=self._chat.method).method,
            "max_tokens": prompt.max_tokens,
            "dropped_turns": prompt.dropped_turns,
            "ignored": self._chat.ignored,
        }
        if self._chat.include_prompt:
            details["prompt"] = prompt.text
        return {"demos": [demo_json(demo) for demo in prompt.demos], "untuned": details}


class _Events:
    """A response written as server-sent events."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.opened = False

    async def open(self) -> None:
        # The second header stops nginx from holding the stream back.
        kind = (b"content-type", b"text/event-stream; charset=utf-8")
        headers = [kind, (b"x-accel-buffering", b"no")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self.opened = True

    async def send(self, event: Json) -> None:
        # ASCII only, since some clients split lines at U+2028 and its like.
        await self._write(f"data: {json.dumps(event, separators=(',', ':'))}")

    async def keep_alive(self) -> None:
        """Send comments until cancelled, so that no proxy or client gives up on a long prefill."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            try:
                await self._write(": keep-alive")
            except ClientDisconnect:
                return

    async def close(self, last: str) -> None:
        await self._write(f"data: {last}", more=False)

    async def _write(self, line: str, more: bool = True) -> None:
        message = {"type": "http.response.body", "body": f"{line}\n\n".encode(), "more_body": more}
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await self._send(message)
        except (TimeoutError, OSError) as error:
            # A client that has stopped reading must not keep its place for ever.
            raise ClientDisconnect from error


def _said(text: str) -> Json:
    return {"role": "assistant", "content": text, "refusal": None}


def _choice(index: int, finish_reason: str | None, **content: Json) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(replies: list[Reply]) -> Json:
    usage, written = replies[0].usage, sum(reply.tokens for reply in replies)
    cached = None if usage.cached_tokens is None else {"cached_tokens": usage.cached_tokens}
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": written,
        "total_tokens": usage.prompt_tokens + written,
        "prompt_tokens_details": cached,
    }
