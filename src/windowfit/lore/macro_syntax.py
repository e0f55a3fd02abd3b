"""Parses text with `{{macros}}` into a tree. Parsing never fails: malformed syntax stays literal text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

CASE_CONVERTERS = {"uppercase": str.upper, "lowercase": str.lower}

_DELIMITER = re.compile(r"(\{\{//|\{\{(?!\{)|\}\})")


@dataclass(slots=True)
class Macro:
    """One `{{...}}`. `children` are the text and the nested macros between the braces."""

    children: list[MacroNode]
    prefix: str
    """The text before the first nested macro, in lower case."""


class MacroBranch(NamedTuple):
    """The nodes that follow `opener`, such as `{{#if ...}}` or `{{else}}`, up to the next tag of the block."""

    opener: Macro
    children: list[MacroNode]


@dataclass(slots=True)
class MacroBlock:
    """A conditional with its branches, or a case conversion with one branch."""

    kind: str
    """`if`, or a key of `CASE_CONVERTERS`."""
    branches: list[MacroBranch]


type MacroNode = str | Macro | MacroBlock


def parse_macros(text: str) -> list[MacroNode]:
    """Return the nodes of `text`, without its comments."""
    # The first item is the top level. Each further item holds the children of a macro that is still open.
    stack: list[list[MacroNode]] = [[]]
    tokens = iter(_DELIMITER.split(text))
    for token in tokens:
        if token == "{{//":
            stack[-1] += _consume_comment(tokens)
        elif token == "{{":
            stack.append([])
        elif token == "}}" and len(stack) > 1:
            children = stack.pop()
            prefix = children[0].lower() if children and isinstance(children[0], str) else ""
            stack[-1].append(Macro(_group_blocks(children), prefix))
        elif token:
            stack[-1].append(token)
    nodes, *unclosed_macros = stack
    for children in unclosed_macros:
        nodes += ["{{", *children]
    return _group_blocks(nodes)


def _consume_comment(tokens: Iterator[str]) -> list[str]:
    """Consume `tokens` through the next `}}` and return []. If there is none, return the comment as literal text."""
    comment = ["{{//"]
    for token in tokens:
        if token == "}}":
            return []
        comment.append(token)
    return comment


def _group_blocks(nodes: list[MacroNode]) -> list[MacroNode]:
    """Return `nodes` with each opening tag, its content and its closing tag replaced by a block."""
    top_level: list[MacroNode] = []
    open_blocks: list[MacroBlock] = []
    for node in nodes:
        if isinstance(node, Macro):
            open_kind = open_blocks[-1].kind if open_blocks else None
            if node.prefix.startswith("#if ") or node.prefix in CASE_CONVERTERS:
                kind = node.prefix if node.prefix in CASE_CONVERTERS else "if"
                open_blocks.append(MacroBlock(kind, [MacroBranch(node, [])]))
                continue
            if open_kind == "if" and (node.prefix == "else" or node.prefix.startswith("else if ")):
                open_blocks[-1].branches.append(MacroBranch(node, []))
                continue
            if open_kind and node.prefix == f"/{open_kind}":
                node = open_blocks.pop()
        siblings = open_blocks[-1].branches[-1].children if open_blocks else top_level
        siblings.append(node)
    # The tags of a block that is never closed become ordinary macros, which expand to themselves.
    for block in open_blocks:
        for opener, children in block.branches:
            top_level += [opener, *children]
    return top_level
