"""The routes that the page uses."""

import json

from hypothesis import given
from hypothesis import strategies as st

from untuned import Pool
from untuned.server.markdown import tree

NEW = {"question": "Who keeps the lighthouse?", "answer": "Ida does."}


def prompt(site):
    return site.post(question=NEW["question"], include_prompt=True).json()["untuned"]["prompt"]


def test_each_change_is_stored_and_shapes_the_next_prompt(site):
    added = site.http.post("/api/demos", json=NEW).json()
    address = f"/api/demos/{added['id']}"
    assert "Ida does." in prompt(site)
    site.http.patch(address, json={"answer": "Otto does.", "pinned": True}).raise_for_status()
    assert "Otto does." in prompt(site)
    assert Pool("own").get(added["id"]).pinned
    site.http.delete(address).raise_for_status()
    assert "does." not in prompt(site)
    for method in ("GET", "PATCH", "DELETE"):
        assert site.http.request(method, address, json={}).status_code == 404


def test_browsing_and_searching(site):
    page = site.http.get("/api/demos?offset=1&limit=2").json()
    assert page["total"] == 4
    assert [demo["id"] for demo in page["demos"]] == [demo.id for demo in Pool("own")][1:3]
    best = site.http.get("/api/demos?q=spider legs").json()["demos"][0]
    assert (best["answer"], best["score"] > 0) == ("A spider has eight legs.", True)
    for query in ("limit=101", "offset=-1", "offset=x"):
        assert site.http.get(f"/api/demos?{query}").json()["error"]["param"] in query


def test_a_bad_demo_is_refused(site):
    for body in [NEW | {"answer": " "}, {"question": "Only?"}, NEW | {"pool": "other"}]:
        assert site.http.post("/api/demos", json=body).status_code == 400
    assert len(Pool("own")) == 4


def test_a_read_only_server_changes_nothing(scripted):
    site = scripted(read_only=True)
    before = list(Pool("own"))
    for method, tail in [("POST", ""), ("PATCH", before[0].id), ("DELETE", before[0].id)]:
        response = site.http.request(method, f"/api/demos/{tail}".rstrip("/"), json=NEW)
        assert response.status_code == 403
    assert list(Pool("own")) == before


def test_a_file_is_not_edited_and_the_error_says_what_to_do(scripted, tmp_path):
    (tmp_path / "demos.jsonl").write_text(json.dumps(NEW))
    site = scripted(pool=tmp_path / "demos.jsonl")
    (demo,) = site.http.get("/api/demos").json()["demos"]
    response = site.http.delete(f"/api/demos/{demo['id']}")
    assert response.status_code == 400
    assert "untuned pool add" in response.json()["error"]["message"]


def elements(nodes, depth=1):
    for node in nodes:
        if isinstance(node, dict):
            yield node | {"depth": depth}
            yield from elements(node["children"], depth + 1)


def test_markdown_becomes_a_tree():
    assert tree("3. **a** `b`\n\n```py x\n<c>") == [
        {
            "tag": "ol",
            "start": 3,
            "children": [
                {
                    "tag": "li",
                    "children": [
                        {"tag": "strong", "children": ["a"]},
                        " ",
                        {"tag": "code", "children": ["b"]},
                    ],
                }
            ],
        },
        {"tag": "pre", "language": "py", "children": ["<c>"]},
    ]


PIECES = ["<script>", "<img src=x>", "![a](", "[a](", "javascript:f", "data:image/png;,", "//a"]
PIECES += ["https://a.example", ")", "<", ">", "\n", "*", "`", " ", "a", "*" * 200, "> " * 200]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_markdown_holds_no_image_script_or_deep_nesting(text):
    for element in elements(tree(text)):
        assert element["tag"] not in ("img", "script", "")
        assert element.get("href", "https://").startswith("https://")
        assert element["depth"] <= 42
