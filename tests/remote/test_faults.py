import asyncio
import threading
import time
from email.utils import formatdate

import pytest
from remote.standin import WHOLE, event, replies, stalls, streams, usage
from servers import free_port

from untuned.engines.remote import client, retry
from untuned.errors import EngineError, InputError

HELLO = event(" Hello")


@pytest.fixture
def waits(monkeypatch):
    """The pauses between tries, which are noted instead of taken."""
    noted = []

    async def note(seconds):
        noted.append(seconds)

    monkeypatch.setattr(retry, "sleep", note)
    return noted


def test_a_refused_connection_is_tried_again_with_growing_pauses(connect, waits):
    with pytest.raises(EngineError, match=r"connection refused.*Start it.*Tried 5 times"):
        connect(f"127.0.0.1:{free_port()}").ask("Hi")
    assert len(waits) == 4 and waits == sorted(waits)


def test_a_server_that_starts_late_is_used(connect, serve, monkeypatch):
    port = free_port()

    async def start_it(_):
        serve(port=port)

    monkeypatch.setattr(retry, "sleep", start_it)
    assert connect(f"127.0.0.1:{port}").ask("Hi").text == "Hello there."


@pytest.mark.parametrize(
    "fault",
    [replies(429), replies(500), replies(503, "<html>"), streams(end=False), streams(event(""))],
)
def test_a_fault_before_any_text_is_tried_again(connect, serve, fault):
    server = serve(fault, fault, WHOLE)
    assert "".join(connect(server.url).stream("Hi")) == "Hello there."
    assert len(server.bodies) == 3


def test_retry_after_is_kept(connect, serve, waits):
    date = formatdate(time.time() + 50, usegmt=True)
    script = [replies(429, Retry_After=after) for after in ("7", date, "soon")]
    connect(serve(*script, WHOLE).url).ask("Hi")
    assert 7 <= waits[0] < 8 < waits[1] < 51 and waits[2] < 1


@pytest.mark.parametrize(
    ("fault", "words", "requests"),
    [
        (replies(500, {"error": {"message": "out of memory"}}), "500.*out of memory", 5),
        (replies(429, Retry_After=3600), "wait of 3600 s", 1),
        (replies(401), "401.*UNTUNED_REMOTE_KEY", 1),
        (replies(400, {"error": "bad top_k"}), "400.*bad top_k", 1),
        (replies(200, "<html>Log in</html>"), "not a JSON object.*Log in", 1),
        (replies(200, "[" * 100_000), "not a JSON object", 1),
        (replies(200, {"ok": True}), "did not reply with a completion", 1),
        (streams(event(5)), "did not reply with a completion", 1),
        (streams(event("", "content_filter")), "content_filter", 1),
    ],
)
def test_a_fault_that_stays_is_named(connect, serve, fault, words, requests):
    server = serve(fault)
    with pytest.raises(EngineError, match=words):
        connect(server.url).ask("Hi")
    assert len(server.bodies) == requests


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (streams(HELLO, end=False), "broke the connection"),
        (streams(HELLO), "ended its stream early"),
        (streams(HELLO, "data: [DONE]\n\n"), "ended its stream early"),
        (streams(HELLO, event(" there", "stop")[:30]), "ended its stream early"),
        (streams(HELLO, "data: oops\n\n"), "not a JSON object"),
        (streams(HELLO, 'data: {"error": {"message": "GPU lost"}}\n\n'), "GPU lost"),
        (streams(HELLO, event("", "abort")), "abort"),
        (streams(HELLO, event("", "stop"), usage(3, 1)), "read only 3 of"),
        (streams(HELLO, event("x" * 10_000)), "ignores the limit"),
    ],
)
def test_a_fault_after_text_is_never_a_reply_nor_tried_again(connect, serve, fault, words):
    server, seen = serve(fault, WHOLE), []
    assistant = connect(server.url)
    stream = assistant.stream("Hi")
    with pytest.raises(EngineError, match=f"{words}.*incomplete"):
        seen.extend(stream)
    assert (seen, stream.replies, len(server.bodies)) == (["Hello"], [], 1)
    assert assistant.ask("Hi").text == "Hello there."


def test_a_cut_after_the_last_word_loses_nothing(connect, serve):
    reply = connect(serve(streams(event(" Hello there", "stop"), end=False)).url).ask("Hi")
    assert (reply.text, reply.tokens, reply.usage.cached_tokens) == ("Hello there", 2, None)


def test_events_may_be_split_anywhere_and_mixed_with_comments(connect, serve):
    sent = ': ping\r\n\r\nevent: x\r\ndata:{"choices":[{"text":"é🦊"}]}\r\n\r\n'
    sent += event("\ud83d", "stop")
    server = serve(streams(*(bytes([byte]) for byte in sent.encode())))
    assert connect(server.url).ask("Hi").text == "é🦊?"


def test_an_endless_line_is_refused(connect, serve, monkeypatch):
    monkeypatch.setattr(client, "MAX_MESSAGE_BYTES", 10_000)
    with pytest.raises(EngineError, match="over 10000 bytes"):
        connect(serve(stalls("x" * 20_000)).url).ask("Hi")


@pytest.mark.parametrize("before", [(), (HELLO,)])
def test_a_stall_ends_the_request(connect, serve, monkeypatch, before):
    monkeypatch.setenv("UNTUNED_TIMEOUT", "1")
    server = serve(stalls(*before))
    with pytest.raises(EngineError, match=r"stalled.*UNTUNED_TIMEOUT"):
        connect(server.url).ask("Hi")
    assert server.hung_up.wait(30) and len(server.bodies) == 1


def test_waiting_in_a_busy_servers_queue_is_no_stall(connect, serve, monkeypatch):
    monkeypatch.setenv("UNTUNED_TIMEOUT", "1")
    one_at_a_time = threading.Lock()

    def slow_words():
        for _ in range(15):
            time.sleep(0.1)
            yield HELLO
        yield event("", "stop")

    def step(call):
        with one_at_a_time:
            call.stream(slow_words())

    server = serve(step)
    assert len(asyncio.run(connect(server.url).asample("Hi", 2))) == 2


def test_one_failed_sample_ends_the_others(connect, serve):
    server = serve(stalls(HELLO), replies(400))
    with pytest.raises(EngineError, match="400"):
        connect(server.url).sample("Hi", 2)
    assert server.hung_up.wait(30)


@pytest.mark.parametrize("value", ["0", "soon", "nan"])
def test_a_bad_timeout_is_refused(connect, serve, monkeypatch, value):
    monkeypatch.setenv("UNTUNED_TIMEOUT", value)
    with pytest.raises(InputError, match="UNTUNED_TIMEOUT"):
        connect(serve().url).ask("Hi")
