"""Many streams at once, and ending them."""

import asyncio
import signal
import subprocess
import sys
import threading
from contextlib import aclosing

import pytest
from remote.standin import WHOLE, event, stalls, streams
from support import SMALL_MODEL, run_cli

from untuned.errors import EngineError

ASK = ["ask", "Hi", "--model", SMALL_MODEL, "--method", "zero-shot", "--url"]


def test_256_streams_are_open_at_once_and_no_more(connect, serve):
    seen_then = []
    everyone_is_here = threading.Barrier(256, lambda: seen_then.append(len(server.bodies)), 120)

    def step(call):
        everyone_is_here.wait()
        WHOLE(call)

    async def run():
        return await asyncio.gather(*(assistant.asample(f"Q{i}", 4) for i in range(128)))

    server = serve(step)
    assistant = connect(server.url)
    assert {reply.text for four in asyncio.run(run()) for reply in four} == {"Hello there."}
    assert seen_then == [256, 512]


def test_requests_wait_in_order_and_a_closed_one_is_never_sent(connect, serve):
    server = serve(stalls(event(" Hello")), WHOLE)
    assistant = connect(server.url, concurrency=1)

    async def run():
        async with aclosing(assistant.astream("First", seed=0)) as first:
            await anext(first)
            queued = [assistant.stream("Later", seed=seed).acollect() for seed in (1, 2, 3)]
            tasks = list(map(asyncio.create_task, queued))
            await asyncio.sleep(0)
            tasks.pop(1).cancel()
            await asyncio.sleep(0)
        await asyncio.gather(*tasks)

    asyncio.run(run())
    assert [body["seed"] for body in server.bodies] == [0, 1, 3]
    assert server.hung_up.wait(30)


def test_our_stop_hangs_up_on_a_server_that_ignores_it(connect, serve):
    server = serve(stalls(event(" Hello\nQues"), event("tion: and on")))
    reply = connect(server.url).ask("Hi")
    assert (reply.text, reply.finish_reason) == ("Hello", "stop")
    assert server.hung_up.wait(30)


def test_closing_leaves_no_thread_and_refuses_more(connect, serve):
    before = {thread for thread in threading.enumerate() if thread.name == "remote"}
    assistant = connect(serve().url)
    late = assistant.stream("Hi")
    assistant.close()
    assert {thread for thread in threading.enumerate() if thread.name == "remote"} == before
    with pytest.raises(EngineError, match="closed"):
        late.collect()


def test_ctrl_c_hangs_up(serve):
    server = serve(stalls(event(" Hello")))
    with subprocess.Popen(
        [sys.executable, "-m", "untuned", *ASK, server.url],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A test run in the background passes on an ignored Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.read(5) == b"Hello"
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors.strip()) == (130, b"")
    assert server.hung_up.wait(30)


def test_the_command_fails_on_a_cut_stream(serve):
    result = run_cli(*ASK, serve(streams(event(" Hello"), end=False)).url, "--json")
    assert (result.returncode, result.stdout) == (1, "")
    assert "incomplete" in result.stderr
