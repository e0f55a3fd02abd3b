"""The nesting of lines, derived from their indentation. It needs no grammar, so it also works on a part of a file."""

import re
from collections.abc import Iterator, Sequence

from windowfit.fitting.text.shortening.lines import LinePart
from windowfit.fitting.text.shortening.structure import Structure

NO_PARENT = -1

_TAB_WIDTH = 4
_HALF_LEVEL = 0.5
# Such a line belongs to the block above it, although it is not indented further.
_BLOCK_CONTINUATION = re.compile(r"[)\]}]|\{\s*$|</|(?:end|fi|done|esac|where)\b[\s;]*$|(?:public|private|protected):")
_CLOSING_LINE = re.compile(r"\s*(?:[)\]};,]+|</[\w:.-]+>|end)\s*$")
_TRIPLE_QUOTE = re.compile("\"\"\"|'''")


class BlockTree:
    """The blocks of lines that have `depths`. A line with the depth None is blank, and belongs to the block above."""

    def __init__(self, depths: Sequence[float | None]) -> None:
        self.parents = [NO_PARENT] * len(depths)
        self.stops = list(range(1, len(depths) + 1))
        """For each line, the end of the block that it opens, without trailing blank lines."""
        self._depths = depths
        open_blocks: list[tuple[float, int]] = []
        content_stop = 0
        for index, depth in enumerate(depths):
            if depth is None:
                continue
            while open_blocks and open_blocks[-1][0] >= depth:
                _, closed_index = open_blocks.pop()
                self.stops[closed_index] = content_stop
            if open_blocks:
                _, self.parents[index] = open_blocks[-1]
            open_blocks.append((depth, index))
            content_stop = index + 1
        for _, index in open_blocks:
            self.stops[index] = content_stop

    def iter_children(self, parent: int) -> Iterator[int]:
        """Yield the first line of each block directly inside `parent`, which may be `NO_PARENT`."""
        index = parent + 1
        stop = len(self.stops) if parent == NO_PARENT else self.stops[parent]
        while index < stop:
            if self._depths[index] is not None:
                yield index
            index = self.stops[index]

    def add_dependencies(self, structure: Structure, part: LinePart) -> None:
        """Make each line depend on the line that opens its block."""
        pieces = part.pieces
        for piece, parent in zip(pieces, self.parents, strict=True):
            if parent != NO_PARENT:
                structure.dependencies[piece] = (pieces[parent],)


def is_closing_line(line: str) -> bool:
    return bool(_CLOSING_LINE.match(line))


def measure_indentation(lines: Sequence[str], *, nests_list_items: bool = False) -> list[float | None]:
    """Return the depth of each line for a `BlockTree`. With `nests_list_items`, `- item` is inside the key above it."""
    depths: list[float | None] = []
    string_depth: float | None = None
    for index, line in enumerate(lines):
        content = line.lstrip()
        if not content:
            depths.append(None)
            continue
        indentation = len(line) - len(content)
        depth: float = indentation + (_TAB_WIDTH - 1) * line.count("\t", 0, indentation)
        if string_depth is not None:
            depth = max(depth, string_depth + _HALF_LEVEL)
        elif _BLOCK_CONTINUATION.match(content):
            depth += 0 if _starts_record(lines, index) else _HALF_LEVEL
        elif nests_list_items and content.startswith(("- ", "-\n")):
            depth += _HALF_LEVEL
        if ('"""' in content or "'''" in content) and len(_TRIPLE_QUOTE.findall(content)) % 2:
            string_depth = depth if string_depth is None and _can_open_string(lines, index) else None
        depths.append(depth)
    _indent_comments(lines, depths)
    return depths


def _starts_record(lines: Sequence[str], index: int) -> bool:
    """Return whether the line is a `{` that starts an element of a list, and not the body of the line above."""
    return lines[index].strip() == "{" and (not index or lines[index - 1].rstrip().endswith((",", "[", "}")))


def _can_open_string(lines: Sequence[str], index: int) -> bool:
    """Return False for quotes that close a string which began before the first line."""
    if not _TRIPLE_QUOTE.fullmatch(lines[index].strip()):
        return not lines[index].rstrip().endswith('."""')
    return not index or lines[index - 1].rstrip().endswith((":", "(", ","))


def _indent_comments(lines: Sequence[str], depths: list[float | None]) -> None:
    """Keep a comment or a preprocessor directive in the first column from ending the block around it."""
    next_depth = 0.0
    for index in reversed(range(len(lines))):
        depth = depths[index]
        if depth == 0 and lines[index].startswith(("#", "//")):
            depths[index] = next_depth
        elif depth is not None:
            next_depth = depth
