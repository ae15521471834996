"""Parses Markdown to a tree that the page builds node by node, so no text is ever read as HTML."""

from collections.abc import Iterable
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

Node = str | dict[str, Any]
"""Text, or an element: `tag`, `children` and perhaps `href`, `start` or `language`."""


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


_PARSER = _Parser("js-default", {"html": False, "maxNesting": 20}).disable("image")
_MAX_DEPTH = 40


def tree(text: str) -> list[Node]:
    return _nodes(_PARSER.parse(text))


def _nodes(tokens: Iterable[Token]) -> list[Node]:
    root: list[Node] = []
    parents = [root]
    for token in tokens:
        if token.nesting < 0:
            parents.pop()
        elif token.nesting == 0:
            parents[-1].extend(_leaves(token))
        elif token.hidden or len(parents) > _MAX_DEPTH:
            # The parser's own limit does not cover emphasis.
            parents.append(parents[-1])
        else:
            children: list[Node] = []
            kept = {k: v for k, v in token.attrs.items() if k in ("href", "start") and v != ""}
            parents[-1].append({"tag": token.tag, "children": children, **kept})
            parents.append(children)
    return root


def _leaves(token: Token) -> list[Node]:
    if token.type == "inline":
        return _nodes(token.children or ())
    if token.type in ("fence", "code_block"):
        language = token.info.strip().partition(" ")[0]
        return [{"tag": "pre", "children": [token.content], "language": language}]
    if token.tag:
        return [{"tag": token.tag, "children": [token.content] if token.content else []}]
    return [token.content] if token.content else []
