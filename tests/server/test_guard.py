"""Who may use the server, and what it gives away."""

import logging

import pytest
from support import run_cli

from untuned.errors import EngineError, InputError
from untuned.server.access import Access

DEMO = {"question": "Who?", "answer": "Me."}
PRIVATE = [("GET", "/v1/models"), ("POST", "/v1/chat/completions"), ("GET", "/api/demos")]
PRIVATE += [("POST", "/api/demos"), ("DELETE", "/api/demos/x"), ("GET", "/api/settings")]


def statuses(site, routes, **headers):
    return {site.http.request(*route, json=DEMO, headers=headers).status_code for route in routes}


def test_only_our_own_names_are_answered(scripted):
    site = scripted(allowed_hosts=("Chat.example",))
    for host in ["other.example", "localhost.other.example", "localhost:80@other.example", ""]:
        assert statuses(site, [*PRIVATE, ("GET", "/")], Host=host) == {403}
    for host in ["localhost:9", "LOCALHOST", "127.0.0.1", "[::1]:9", "chat.example:9"]:
        assert statuses(site, [("GET", "/v1/models")], Host=host) == {200}


def test_a_wider_server_also_answers_to_addresses():
    wide = Access(host="0.0.0.0", api_key="sesame")
    assert wide.knows_host("192.0.2.7:8000")
    assert not wide.knows_host("other.example")
    assert not Access().knows_host("192.0.2.7:8000")


def test_other_pages_can_neither_read_nor_edit(site):
    for origin in ["https://other.example", "null", "http://127.0.0.1:9", site.url + ".example"]:
        assert statuses(site, [*PRIVATE, ("OPTIONS", "/v1/models")], Origin=origin) == {403}
    assert len(site.assistant.library) == 4
    own = site.post(headers={"Origin": site.url})
    assert own.status_code == 200
    assert "access-control-allow-origin" not in own.headers


def test_an_allowed_origin_may_chat_but_not_touch_the_pool(scripted):
    origin = {"Origin": "https://app.example"}
    site = scripted(allowed_origins=(origin["Origin"],), api_key="sesame")
    asks = {"Access-Control-Request-Method": "POST"}
    assert site.http.options("/v1/chat/completions", headers=origin | asks).status_code == 200
    origin["Authorization"] = "Bearer sesame"
    answer = site.post(headers=origin).raise_for_status()
    assert answer.headers["access-control-allow-origin"] == origin["Origin"]
    assert statuses(site, [("GET", "/api/demos"), ("POST", "/api/demos")], **origin) == {403}


def test_a_key_guards_all_but_the_page_and_health(scripted):
    site = scripted(api_key="sesame")
    assert statuses(site, PRIVATE) == {401}
    for wrong in ["Bearer wrong", "Bearer", "sesame", "Basic sesame", "Bearer sésame".encode()]:
        assert statuses(site, PRIVATE, Authorization=wrong) == {401}
    assert statuses(site, [("GET", "/"), ("GET", "/page/main.js"), ("GET", "/health")]) == {200}
    assert site.client.chat.completions.create(**site.body()).choices


def test_the_command_refuses_to_listen_widely_without_a_key():
    result = run_cli("serve", "--host", "0.0.0.0", env={"UNTUNED_API_KEY": ""})
    assert result.returncode == 2
    assert "UNTUNED_API_KEY" in result.stderr


@pytest.mark.parametrize(
    "options",
    [
        {"host": ""},
        {"host": "::"},
        {"host": "box.example", "api_key": ""},
        {"api_key": " "},
        {"allowed_origins": ("*",)},
        {"allowed_hosts": ("*",)},
    ],
)
def test_open_settings_are_refused(options):
    with pytest.raises(InputError):
        Access(**options)


def test_only_the_pages_own_files_are_served(site):
    assert statuses(site, [("GET", "/page/..%2Fapp.py"), ("GET", "/docs")]) == {404}
    policy = site.http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


def test_logs_hold_no_text(site, caplog):
    caplog.set_level(logging.DEBUG, "untuned")
    secret = site.engine.text = "quokka"
    site.post(question=secret)
    site.post(question=secret, method=secret)
    site.http.get(f"/api/demos?q={secret}")
    site.http.get(f"/{secret}")
    for site.engine.error in (EngineError(secret), KeyError(secret)):
        site.post(question=secret, stream=True)
    ours = [record.getMessage() for record in caplog.records if "http" not in record.name]
    assert sum("/v1/chat/completions" in line for line in ours) >= 3
    assert any("KeyError" in line for line in ours)
    assert not any(secret in line for line in ours)
