import pytest
from remote.standin import replies

from untuned.engines.remote.address import Address
from untuned.errors import EngineError, InputError


@pytest.mark.parametrize(
    ("url", "api"),
    [
        ("localhost:8000", "http://localhost:8000/v1"),
        ("HTTP://Gpu:80/v1/", "http://gpu/v1"),
        ("https://gpu/llm/v1/completions", "https://gpu/llm/v1"),
        ("https://gpu/llm", "https://gpu/llm/v1"),
        ("https://gpu/v1beta/openai/", "https://gpu/v1beta/openai"),
        ("https://gpu/llm/chat/completions", "https://gpu/llm"),
        ("http://[::1]:11434/api/generate", "http://[::1]:11434/v1"),
    ],
)
def test_urls_are_read_in_their_usual_spellings(url, api):
    assert Address.parse(url).api == api


@pytest.mark.parametrize(
    "url",
    ["", "ftp://a", "http://", "a:port", "a b", "a..b", "http://[", "me:secret@a", "a?key=secret"],
)
def test_other_urls_are_refused_without_showing_a_secret(url):
    with pytest.raises(InputError) as refusal:
        Address.parse(url)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "variable"),
    [
        ("https://api.openai.com", "OPENAI_API_KEY"),
        ("http://api.openai.com/v1", None),
        ("https://api.openai.com.example/v1", None),
        ("https://gateway.example/ours/v1", "UNTUNED_REMOTE_KEY"),
        ("https://gateway.example/theirs/v1", None),
        ("https://gateway.example:444/ours", None),
    ],
)
def test_a_key_belongs_to_one_url(monkeypatch, url, variable):
    monkeypatch.setenv("OPENAI_API_KEY", "a")
    monkeypatch.setenv("UNTUNED_REMOTE_KEY", "b")
    monkeypatch.setenv("UNTUNED_URL", "https://gateway.example/ours")
    assert Address.parse(url).key_variable() == variable


@pytest.mark.parametrize(
    ("key", "url"), [("UNTUNED_REMOTE_KEY", "UNTUNED_URL"), ("OPENAI_API_KEY", "OPENAI_BASE_URL")]
)
def test_only_the_server_it_was_set_for_gets_a_key(connect, serve, monkeypatch, key, url):
    ours, other = serve(), serve()
    monkeypatch.setenv(key, "secret")
    monkeypatch.setenv(url, f"{ours.url}/v1")
    monkeypatch.setenv("UNTUNED_API_KEY", "for untuned serve")
    for server in (ours, other):
        connect(server.url).ask("Hi")
    assert (ours.keys, other.keys) == ({"Bearer secret"}, {None})
    assert Address.parse("https://api.openai.com").key_variable() is None


def test_a_redirect_is_not_followed(connect, serve):
    other = serve()
    with pytest.raises(EngineError, match="Redirects are not followed"):
        connect(serve(replies(307, Location=f"{other.url}/v1/completions")).url).ask("Hi")
    assert not other.keys


def test_loopback_goes_through_no_proxy(connect, serve, monkeypatch):
    proxy = serve()
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.delenv("no_proxy", raising=False)
    assert connect(serve().url).ask("Hi").text and not proxy.keys


@pytest.mark.parametrize(
    ("key", "words"), [("secret", "Check the key"), ("secret\nx", "no usable")]
)
def test_a_wrong_key_is_not_shown(connect, serve, monkeypatch, key, words):
    server = serve(replies(401, {"error": "Wrong key: secret"}))
    monkeypatch.setenv("UNTUNED_REMOTE_KEY", key)
    monkeypatch.setenv("UNTUNED_URL", server.url)
    with pytest.raises((EngineError, InputError), match=words) as refusal:
        connect(server.url).ask("Hi")
    assert "secret" not in str(refusal.value)
