"""Servers made up for the tests: one that follows a script, and one that acts as SGLang."""

import json
import select
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import SMALL_MODEL

from untuned.engines.stream import Stream
from untuned.errors import EngineError
from untuned.records import Prompt, Sampling


def event(text, finish_reason=None, **more):
    choice = {"index": 0, "text": text, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice], **more})}\n\n"


def usage(prompt_tokens, completion_tokens, **more):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, **more}
    return f"data: {json.dumps({'choices': [], 'usage': counts})}\n\ndata: [DONE]\n\n"


def streams(*parts, end=True):
    """A step of a script. Without `end`, the connection is cut after the parts."""
    return lambda call: call.stream(parts, end)


def replies(status, value="no", **headers):
    return lambda call: call.reply(status, value, **headers)


def stalls(*parts):
    """Sends the parts, then nothing until the client hangs up."""

    def step(call):
        if parts:
            call.stream(parts, end=False)
        if select.select([call.connection], [], [], 60)[0]:
            call.server.hung_up.set()

    return step


WHOLE = streams(event(" Hello"), event(" there.", "stop"))


class Call(BaseHTTPRequestHandler):
    """One request."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        self.close_connection = True
        self.server.keys.add(self.headers["Authorization"])
        with suppress(ConnectionError):
            self.server.route(self)

    do_GET = do_POST

    def reply(self, status, value, **headers):
        data = (value if isinstance(value, str) else json.dumps(value)).encode()
        self._start(status, Content_Length=len(data), **headers)
        self.wfile.write(data)

    def stream(self, parts, end=True):
        self._start(200, Content_Type="text/event-stream", Transfer_Encoding="chunked")
        for part in parts:
            data = part.encode() if isinstance(part, str) else part
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        if end:
            self.wfile.write(b"0\r\n\r\n")

    def _start(self, status, **headers):
        self.send_response(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def log_message(self, *_):
        pass


class StandIn(ThreadingHTTPServer):
    """Says it is `owner`. Each completion takes the next step of `script`; the last repeats."""

    request_queue_size = 1024

    def __init__(self, tokenizer, *script, owner="vllm", names=(SMALL_MODEL,), context=512, port=0):
        super().__init__(("127.0.0.1", port), Call)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.tokenizer, self.context = tokenizer, context
        self.script = list(script or [WHOLE])
        self.cards = [{"id": name, "owned_by": owner, "max_model_len": context} for name in names]
        self.tokenizes = True
        self.bodies, self.keys, self.hung_up = [], set(), threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def route(self, call):
        if call.path == "/v1/models":
            call.reply(200, {"data": self.cards})
        elif call.path == "/tokenize" and self.tokenizes:
            call.reply(200, {"tokens": self.tokenizer.encode_plain(call.body["prompt"])})
        elif call.path.endswith("/completions"):
            self.bodies.append(call.body)
            self.complete(call)
        else:
            call.reply(404, {"detail": "Not Found"})

    def complete(self, call):
        (self.script.pop(0) if len(self.script) > 1 else self.script[0])(call)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class SglangStandIn(StandIn):
    """SGLang's routes and refusals, as read from its source, in front of a local engine."""

    def __init__(self, engine, tokenizer):
        super().__init__(tokenizer, owner="sglang", context=engine.context)
        self.engine = engine

    def route(self, call):
        if call.path != "/generate":
            return super().route(call)
        ids = call.body["input_ids"]
        scores = [None, *self.engine.logprobs(ids, 1)]
        found = [[score, token, None] for score, token in zip(scores, ids, strict=True)]
        start = call.body.get("logprob_start_len", -1) if call.body.get("return_logprob") else -1
        call.reply(200, {"text": "", "meta_info": {"input_token_logprobs": found[start:]}})

    def complete(self, call):
        body = {"max_tokens": 16, "top_k": -1, "top_p": 1, "stop": [], "seed": 42} | call.body
        rules = {
            "top_k must be -1 or at least 1": body["top_k"] == -1 or body["top_k"] >= 1,
            "top_p must be in (0, 1]": 0 < body["top_p"] <= 1,
            "too many stops": len(body["stop"]) <= 32,
            "the input is too long": len(body["prompt"]) < self.context - 6,
            "too many tokens requested": len(body["prompt"]) + body["max_tokens"] <= self.context,
        }
        if broken := [rule for rule, kept in rules.items() if not kept]:
            return call.reply(400, {"object": "error", "message": broken[0], "code": 400})
        with suppress(EngineError):  # The engine may close before a hang-up is noticed.
            call.stream(self._events(body))

    def _events(self, body):
        prompt = Prompt("", tuple(body["prompt"]), body["max_tokens"], tuple(body["stop"]))
        sampling = Sampling(body["temperature"], body["top_p"], body["seed"])
        with Stream(self.engine, prompt, sampling) as stream:
            yield from map(event, stream)
        reply = stream.reply
        yield event("", reply.finish_reason)
        cached = reply.usage.cached_tokens
        details = {"cached_tokens": cached} if cached else None
        yield usage(prompt.tokens, reply.tokens, prompt_tokens_details=details)
