"""Real model servers on loopback, each started once a session. A fixture gives its URL."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx2
import psutil
import pytest
from support import INSTRUCT_MODEL, ROOT, SMALL_MODEL

from untuned.hub import DESCRIPTION_FILES, SAFETENSORS_FILES, locate

TOOLS = ROOT / ".tools"
CONTEXT = 2048
"""Tokens that one request may hold on each server of the base model."""
VLLM_ENV = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "HF_HUB_OFFLINE": "1",
}


def tool(path, installer="install-test-servers"):
    """A file under .tools/. Without it the test is skipped, except in CI, where it fails."""
    if not (TOOLS / path).exists():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f".tools/{path} is missing; run scripts/{installer}")
    return TOOLS / path


def gguf_file(model):
    return tool(f"models/{model.split('/')[1]}.gguf")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(command, port, folder, ready="/health", env=None):
    """Start a server, yield its URL once it answers, and end it with all of its children."""
    url, log = f"http://127.0.0.1:{port}", folder / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | (env or {}),
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        deadline = time.monotonic() + 600
        while not _answers(url + ready):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.1)
        yield url
    finally:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            for member in [parent, *parent.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def _answers(url):
    try:
        return httpx2.get(url, trust_env=False, verify=False).is_success
    except httpx2.TransportError:
        return False


def run_llama_server(file, folder, *flags, context=CONTEXT, slots=2):
    port = free_port()
    command = [tool("llama.cpp/bin/llama-server"), "--model", file, "--offline", "--no-webui"]
    command += ["--host", "127.0.0.1", "--port", port, "--no-warmup", "--threads", 1]
    command += ["--ctx-size", context * slots, "--parallel", slots, *flags]
    return running(command, port, folder)


@pytest.fixture(scope="session")
def instruct_server(tmp_path_factory):
    """llama-server with SmolLM2-135M-Instruct, under any model name. The URL ends in /v1."""
    folder = tmp_path_factory.mktemp("instruct")
    with run_llama_server(gguf_file(INSTRUCT_MODEL), folder, context=4096) as url:
        yield f"{url}/v1"


@pytest.fixture(scope="session")
def llama_server(tmp_path_factory):
    """The base model, behind defaults that would spoil any reply that used them."""
    flags = ["--top-k", 1, "--repeat-penalty", 2, "--seed", 1, "--metrics"]
    with run_llama_server(gguf_file(SMALL_MODEL), tmp_path_factory.mktemp("llama"), *flags) as url:
        yield url


def add_to_ollama(url, folder, name, file):
    """Register a model whose template and sampler would spoil any reply that used them."""
    lines = [f"FROM {file}", 'TEMPLATE "Never answer. {{ .Prompt }} No, no, no,"']
    settings = {"top_k": 1, "repeat_penalty": 2, "stop": "Paris", "seed": 1, "num_thread": 1}
    lines += [f"PARAMETER {key} {value}" for key, value in settings.items()]
    (folder / "Modelfile").write_text("\n".join(lines))
    subprocess.run(
        [tool("ollama/bin/ollama"), "create", name, "--file", folder / "Modelfile"],
        env=os.environ | {"HOME": str(folder), "OLLAMA_HOST": url},
        check=True,
        capture_output=True,
    )


@pytest.fixture(scope="session")
def ollama_log(tmp_path_factory):
    return tmp_path_factory.mktemp("ollama") / "server.log"


@pytest.fixture(scope="session")
def ollama_server(ollama_log):
    """Ollama, with the base model under the name 'smol'."""
    folder, port, file = ollama_log.parent, free_port(), gguf_file(SMALL_MODEL)
    env = {
        "HOME": str(folder),
        "OLLAMA_MODELS": str(folder / "models"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_DEBUG": "1",  # Only its log tells of cache hits.
    }
    with running([tool("ollama/bin/ollama"), "serve"], port, folder, "/api/version", env) as url:
        add_to_ollama(url, folder, "smol", file)
        yield url
    shutil.rmtree(folder / "models")


@pytest.fixture(scope="session")
def vllm_server(tmp_path_factory):
    port = free_port()
    command = [tool("vllm/bin/python", "install-vllm"), "-m", "vllm.entrypoints.openai.api_server"]
    command += ["--host", "127.0.0.1", "--port", port, "--max-model-len", CONTEXT]
    command += ["--model", locate(SMALL_MODEL, DESCRIPTION_FILES + SAFETENSORS_FILES)]
    command += ["--served-model-name", SMALL_MODEL, "--dtype", "float32", "--enforce-eager"]
    command += ["--enable-prompt-tokens-details", "--max-num-batched-tokens", CONTEXT]
    command += ["--override-generation-config", '{"top_k": 1, "repetition_penalty": 2}']
    with running(command, port, tmp_path_factory.mktemp("vllm"), env=VLLM_ENV) as url:
        yield url
