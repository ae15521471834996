"""What a request may hold, and what it is told when it may not."""

import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import SMALL_MODEL

from untuned.server.body import MAX_BYTES
from untuned.server.chat_request import ChatRequest

PATH = "/v1/chat/completions"
TOOL = {"type": "function", "function": {"name": "now", "parameters": {}}}


def said(content, role="user", **more):
    return {"role": role, "content": content, **more}


def test_roles_history_and_parts_reach_the_prompt(site):
    parts = [{"type": "text", "text": "First part."}, {"type": "text", "text": "Second part."}]
    messages = [
        said("Be brief.", "system"),
        said([{"type": "text", "text": "Be kind."}], "developer"),
        said("Earlier question?", name="Ann"),
        said("Earlier answer.", "assistant", tool_calls=None),
        said(parts),
    ]
    prompt = site.post(messages=messages, include_prompt=True).json()["untuned"]["prompt"]
    assert prompt == site.engine.jobs[0].prompt.text
    expected = ["Be brief.", "Be kind.", "Earlier question?", "Earlier answer.", "part.\nSecond"]
    places = [prompt.index(text) for text in expected]
    assert places == sorted(places)


def test_a_request_chooses_its_method_and_sampling(site):
    fields = {"temperature": 0.2, "top_p": 0.5, "seed": 7, "n": 2}
    answer = site.post(method="zero-shot", max_tokens=9, max_completion_tokens=5, **fields).json()
    (job,) = site.engine.jobs
    assert {name: getattr(job.sampling, name) for name in fields} == fields
    assert job.prompt.max_tokens == 5
    assert (answer["demos"], answer["untuned"]["method"]) == ([], "zero-shot")


def test_what_clients_send_by_default_is_accepted(site):
    neutral = {"tool_choice": "auto", "frequency_penalty": 0.0, "logprobs": False, "logit_bias": {}}
    nulls = dict.fromkeys(["n", "seed", "stop", "stream", "stream_options", "response_format"])
    answer = site.post(tools=[TOOL], user="ann", **neutral, **nulls).json()
    assert answer["choices"][0]["message"]["content"] == "Scripted."
    assert answer["untuned"]["ignored"] == ["tools", "user"]


def test_any_model_name_gets_the_served_model(site, tmp_path):
    for name in ["gpt-4o", "", None, "nobody/nothing", str(tmp_path)]:
        assert site.post(model=name).json()["model"] == SMALL_MODEL


def test_json_sent_as_a_form_is_read(site):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert site.http.post(PATH, content=json.dumps(site.body()), headers=form).status_code == 200


def test_what_cannot_be_honoured_is_a_400_that_says_why(site):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    cases = [
        ({"messages": [said([image])]}, "only text, not 'image_url'"),
        ({"messages": [said(["bare"])]}, "Each part"),
        ({"tools": [TOOL], "tool_choice": "required"}, "cannot call tools"),
        ({"tools": [TOOL], "tool_choice": TOOL}, "cannot call tools"),
        ({"messages": [said("12:00", "tool"), said("So?")]}, "cannot call tools"),
        ({"response_format": {"type": "json_object"}}, "format"),
        ({"logprobs": True}, "log-probabilities"),
        ({"presence_penalty": 1}, "penalties"),
        ({"pool": "other.jsonl"}, "own flags"),
        ({"template": "Q: {question} A: {answer}"}, "own flags"),
        ({"retriever": "nobody/nothing"}, "own flags"),
        ({"method": "best"}, "Unknown method"),
        ({"method": "chat-template"}, "no chat template"),
        ({"messages": []}, "at least 1"),
        ({"messages": [said("Hi")] * 1001}, "at most 1000"),
        ({"messages": [said("  ")]}, "empty"),
        ({"messages": [said("Hi"), said("Hello", "assistant")]}, "last message"),
        ({"messages": [said("Hi", "robot")]}, "messages.0.role"),
        ({"n": 17}, "16"),
        ({"n": True}, "integer"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"seed": 10**30}, "seed"),
        ({"stop": ["x" * 201]}, "200 characters"),
    ]
    for fields, reason in cases:
        for stream in (False, True):
            response = site.post(stream=stream, **fields)
            error = response.json()["error"]
            assert (response.status_code, error["type"]) == (400, "invalid_request_error"), fields
            assert set(error) == {"message", "type", "param", "code"}
            assert reason in error["message"]
    assert (site.engine.jobs, site.in_progress()) == ([], 0)


def test_a_body_that_is_not_a_request_is_a_400(site):
    start = b'{"messages": [{"role": "user", "content": "'
    broken = [start + b'\\ud800"}]}', start + b'\xff"}]}', start + b'a"}], "top_p": NaN}']
    for body in [b"", b"{", b"[]", b"null", b"[" * 100_000, *broken]:
        response = site.http.post(PATH, content=body)
        assert response.status_code == 400, body[:80]
        assert response.json()["error"]["message"]


def test_a_large_body_is_refused_with_or_without_a_length(site):
    body = json.dumps(site.body("x" * MAX_BYTES)).encode()
    for content in (body, iter([body[:100], body[100:]])):
        response = site.http.post(PATH, content=content)
        assert response.status_code == 413
        assert response.json()["error"]["code"] == "request_too_large"


def test_a_wrong_address_says_where_to_go(site):
    for response, status in [
        (site.http.post("/chat/completions"), 404),
        (site.http.get(PATH), 405),
    ]:
        assert response.status_code == status
        assert "base URL ends in /v1" in response.json()["error"]["message"]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "text", "user"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "text"]), inner)
    ),
    max_leaves=8,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(name=st.sampled_from([*ChatRequest.model_fields, "tool_choice", "content"]), value=VALUES)
def test_no_value_makes_the_server_fail(site, name, value):
    fields = {"messages": [said(value)]} if name == "content" else {name: value}
    assert site.http.post(PATH, content=json.dumps(site.body(**fields))).status_code in (200, 400)
