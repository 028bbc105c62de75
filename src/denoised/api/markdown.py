"""Parses a reply's Markdown for the playground. The page gets a tree, and so never reads HTML."""

import re
from typing import Annotated, ClassVar

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from pydantic import Field

from denoised.api.dialects.dialect import Answer, TokenisingBody
from denoised.api.schemas import Json
from denoised.serving.model import Model
from denoised.settings import Settings

_LONGEST = 1 << 16  # characters; the page leaves a longer reply as it is
_SAFE_LINK = re.compile(r"(https?://|mailto:)", re.IGNORECASE)
_DEEPEST = 32


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_LINK.match(url))


# With no rule for images, one is a link, which the browser does not fetch.
_PARSER = _Parser("js-default", {"html": False, "breaks": True, "maxNesting": 20}).disable("image")


class MarkdownBody(TokenisingBody):
    param: ClassVar[str] = "text"

    text: Annotated[str, Field(max_length=_LONGEST)]

    def answer(self, model: Model, settings: Settings) -> Answer:
        return Answer({"nodes": nodes_of(self.text)})


def nodes_of(text: str) -> list[Json | str]:
    """A node is a text, or a `tag` with its `children`."""
    try:
        return _children(SyntaxTreeNode(_PARSER.parse(text)), 0)
    except RecursionError:  # emphasis can nest without limit
        return [{"tag": "p", "children": [text]}]


def _children(parent: SyntaxTreeNode, depth: int) -> list[Json | str]:
    found: list[Json | str] = []
    for node in parent.children:
        if node.type == "text":
            found.append(node.content)
        elif node.type == "inline" or node.hidden or depth == _DEEPEST:
            found += _children(node, depth)
        elif node.type in ("fence", "code_block"):
            found.append({"tag": "pre", "children": [node.content.removesuffix("\n")]})
        elif node.type == "code_inline":
            found.append({"tag": "code", "children": [node.content]})
        else:
            kept = {name: value for name, value in node.attrs.items() if name in ("href", "start")}
            found.append({"tag": node.tag, "children": _children(node, depth + 1), **kept})
    return found
