"""Source code in any language that is indented. A unit is a definition, and the outline is the list of signatures."""

import re
from collections.abc import Sequence

from windowfit.fitting.text.shortening.blocks import NO_PARENT, BlockTree, measure_indentation
from windowfit.fitting.text.shortening.lines import MAX_UNIT_LINES, LinePart, Lines
from windowfit.fitting.text.shortening.structure import Definition, Structure

_MAX_HEADER_CHARACTERS = 300
_MAX_STATEMENT_GROUP_LINES = 8
_MAX_SIGNATURE_LINES = 6

_DEFINITION = re.compile(
    r"""(?x) \s*+
    (?! (?:if|else|elif|for|foreach|while|switch|match|case|catch|except|with|return|await|raise|throw|new|assert)\b )
    (?: (?:[\w()]+\ ){0,4}?
        (?: def|class|function\*?|fn|fun|func(?:\ \([^)]*\))?|sub|struct|enum|trait|interface|type|module|defp|defmodule
          | impl(?:<[^>]*>)?|object|namespace|message|(?i:create\ (?:or\ replace\ )?(?:table|view|function|procedure)) )
        \ +(?:self\.)?(?P<declared>[\w$]+)
      | (?:\w+\ ){0,3}(?:[\w$]+\.)*(?P<assigned>[\w$]+)\s*(?::[^=]*)?[=:]\s*(?:async\s*)?(?:function\b|.*=>\s*[{(]?\s*$)
      | (?:[\w<>\[\],.:*&?]+\ +){0,6}[*&]*(?:\w+::)*(?P<signature>[\w$]+)\s*(?:<[^()]*>)?\((?!.*(?:=>|function)\W*\{)
    )"""
)
_VARIABLE = re.compile(r"\s*(?:(?:export|pub|const|let|var|static|final|#define) )*([A-Za-z_$][\w$]*)\s*(?::[^=]+)?=")
_COMMENT_TEXT = re.compile(r"\s*+(?:#|//+|\*|--) \w")
_UNFINISHED_COMMENT = re.compile(r"\s*+(?:#|//+|\*|--) .{30,200}[\w,]\r?$")
_PREAMBLE = re.compile(r"\s*(?:@|#|//|/\*|--|\[\w)")
"""A comment, a decorator or an attribute, which belongs to the definition below it."""


def split_code(structure: Structure, lines: Lines) -> LinePart:
    part = LinePart(structure, lines, states_line_ranges=True)
    contents = lines.contents
    tree = BlockTree(measure_indentation(contents))
    tree.add_dependencies(structure, part)
    part.join_wrapped_lines(_UNFINISHED_COMMENT, _COMMENT_TEXT)
    pending = [(NO_PARENT, 0)]
    for parent, level in pending:
        heading = None if parent == NO_PARENT else parent
        group_start = parent + 1  # The lines from here on are in no unit yet.
        preamble_start = None
        for child in tree.iter_children(parent):
            stop = tree.stops[child]
            if _PREAMBLE.match(contents[child]):
                preamble_start = child if preamble_start is None else preamble_start
                continue
            start = child if preamble_start is None else max(preamble_start, child - MAX_UNIT_LINES)
            preamble_start = None
            name = _find_defined_name(contents, child, stop)
            if name:
                structure.definitions.append(Definition(name, part.pieces[start:stop]))
                structure.outline.append((level + 1, [part.pieces[child]]))
                structure.add_dependencies(
                    part.pieces[child], part.pieces[child : _find_signature_stop(contents, child)]
                )
            elif not level and (variable := _VARIABLE.match(contents[child], 0, _MAX_HEADER_CHARACTERS)):
                structure.definitions.append(Definition(variable.group(1), part.pieces[start:stop]))
            if name or stop - group_start > _MAX_STATEMENT_GROUP_LINES:
                part.add_units(group_start, start, heading)
                group_start = start
            if stop - child > MAX_UNIT_LINES or (name and _has_definitions(contents, tree, child)):
                part.add_units(start, child + 1, heading)
                pending.append((child, level + 1 if name else level))
                group_start = stop
            elif name:
                part.add_units(start, stop, heading)
                group_start = stop
        part.add_units(group_start, len(contents) if parent == NO_PARENT else tree.stops[parent], heading)
    return part


def _find_signature_stop(contents: Sequence[str], start: int) -> int:
    """Return the end of the signature at `start`, whose parameters may be on the following lines."""
    if contents[start].count("(") > contents[start].count(")"):
        for index in range(start + 1, min(start + _MAX_SIGNATURE_LINES, len(contents))):
            if contents[index].count(")") > contents[index].count("("):
                return index + 1
    return start


def _has_definitions(contents: Sequence[str], tree: BlockTree, parent: int) -> bool:
    return any(_find_defined_name(contents, child, tree.stops[child]) for child in tree.iter_children(parent))


def _find_defined_name(contents: Sequence[str], start: int, stop: int) -> str:
    """Return the name that the block of lines from `start` to `stop` defines, or ""."""
    header = contents[start]
    if stop == start + 1 and not header.rstrip().endswith(("}", "...")):
        return ""
    match = _DEFINITION.match(header, 0, _MAX_HEADER_CHARACTERS)
    if match is None:
        return ""
    if match.group("signature") and not contents[stop - 1].rstrip().endswith(("}", "},")):
        return ""  # Without a keyword or a body, it is a call.
    return match.group("declared") or match.group("assigned") or match.group("signature")
