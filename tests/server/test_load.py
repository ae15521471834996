"""The queue, disconnects, keep-alives, failures and shutdown."""

import http.client
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx2
import openai
import pytest
from support import SMALL_MODEL, run_cli

from untuned.errors import EngineError
from untuned.server import completion, run


def begin(site, **fields):
    """Send a request and read nothing. Closing the result hangs up."""
    connection = http.client.HTTPConnection(site.url.removeprefix("http://"))
    connection.request("POST", "/v1/chat/completions", json.dumps(site.body(**fields)))
    return closing(connection)


def test_a_full_queue_refuses_until_a_place_is_free(scripted):
    site = scripted(queue=2)
    site.engine.holds = True
    with begin(site), begin(site, stream=True):
        site.until(lambda: len(site.engine.jobs) == 2)
        for stream in (False, True):
            with pytest.raises(openai.RateLimitError) as caught:
                site.client.chat.completions.create(**site.body(stream=stream))
            assert int(caught.value.response.headers["Retry-After"]) > 0
        site.engine.holds = False
        site.engine.finish(site.engine.jobs[0])
        site.until(lambda: site.in_progress() == 1)
        assert site.post().status_code == 200


@pytest.mark.parametrize("text", ["", "Half an answer"], ids=["queued", "writing"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_job_and_frees_its_place(site, stream, text):
    site.engine.holds, site.engine.text = True, text
    with begin(site, stream=stream):
        site.until(lambda: site.engine.jobs)
        assert (site.in_progress(), site.engine.jobs[0].cancelled) == (1, False)
    site.until(lambda: site.engine.jobs[0].cancelled)
    assert site.in_progress() == 0


def test_a_client_that_stops_reading_loses_its_place(site, monkeypatch):
    monkeypatch.setattr(completion, "STALL_SECONDS", 0.2)
    site.engine.holds, site.engine.text = True, ("x" * 100_000 + "\n") * 200
    with begin(site, stream=True):
        site.until(lambda: site.engine.jobs and site.engine.jobs[0].cancelled)
        site.until(lambda: site.in_progress() == 0)


def test_keep_alives_fill_the_wait_for_the_first_token(site, monkeypatch):
    monkeypatch.setattr(completion, "KEEP_ALIVE_SECONDS", 0.01)
    site.engine.holds, site.engine.text = True, ""
    with site.open() as response:
        lines = filter(None, response.iter_lines())
        assert "demos" in json.loads(next(lines).removeprefix("data: "))
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        site.engine.finish(site.engine.jobs[0])
        assert list(lines)[-1] == "data: [DONE]"


@pytest.mark.parametrize(
    ("error", "told"), [(EngineError("It broke."), "It broke."), (KeyError("bug"), "KeyError")]
)
def test_an_engine_failure_fails_only_its_request(site, error, told):
    site.engine.error = error
    with pytest.raises(openai.InternalServerError, match=told):
        site.client.chat.completions.create(**site.body())
    with pytest.raises(openai.APIError, match=told):
        list(site.client.chat.completions.create(**site.body(stream=True)))
    site.engine.error = None
    assert (site.post().status_code, site.in_progress()) == (200, 0)


def test_shutdown_lets_an_answer_finish(site, monkeypatch):
    monkeypatch.setattr(run, "GRACE_SECONDS", 60)
    site.engine.holds = True
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(site.post)
        site.until(lambda: site.engine.jobs)
        site.server.should_exit = True
        site.until(lambda: not site.server.servers[0].is_serving())
        site.engine.finish(site.engine.jobs[0])
        assert answer.result().status_code == 200


def test_shutdown_ends_slow_requests_with_an_error(site, monkeypatch):
    monkeypatch.setattr(run, "GRACE_SECONDS", 0)
    site.engine.holds = True
    unfinished = http.client.HTTPConnection(site.url.removeprefix("http://"))
    unfinished.request("POST", "/v1/chat/completions", b"{", {"Content-Length": "99"})
    with closing(unfinished), ThreadPoolExecutor() as threads:
        whole, streamed = threads.submit(site.post), threads.submit(site.events)
        site.until(lambda: len(site.engine.jobs) == 2)
        site.server.should_exit = True
        assert whole.result().status_code == 503
        assert "shutting down" in streamed.result()[-1]["error"]["message"]
        site.until(lambda: not site.thread.is_alive())
    assert all(job.cancelled for job in site.engine.jobs)


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_the_command_serves_and_stops_cleanly(home, monkeypatch, stop, code):
    monkeypatch.setenv("UNTUNED_API_KEY", "sesame")
    flags = f"--json --port 0 --model {SMALL_MODEL} --engine onnx --method zero-shot".split()
    command = [sys.executable, "-m", "untuned", "serve", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            base_url = json.loads(process.stdout.readline())["base_url"]
            assert base_url.startswith("http://127.0.0.1:")
            assert httpx2.get(f"{base_url}/models").status_code == 401
            with openai.OpenAI(base_url=base_url, api_key="sesame") as client:
                messages = [{"role": "user", "content": "Name a marsupial."}]
                answer = client.chat.completions.create(model="x", messages=messages, max_tokens=3)
            assert answer.usage.completion_tokens > 0
            process.send_signal(stop)
            log = process.communicate(timeout=60)[1].decode()
        finally:
            process.kill()
    assert process.returncode == code
    assert "POST /v1/chat/completions 200" in log
    assert not any(text in log for text in ("Traceback", "marsupial", "sesame"))


def test_a_port_in_use_is_reported_before_the_model_loads(site):
    result = run_cli("serve", "--model", "no-such-folder", "--port", site.url.rpartition(":")[2])
    assert result.returncode == 1
    assert "another --port" in result.stderr
