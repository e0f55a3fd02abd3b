"""The pieces and the rendering that all line-based kinds share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from windowfit.fitting.text.shortening.structure import Highlight, Part, PieceSelection, Structure, Unit, iter_runs

LONG_LINE_CHARACTERS = 800
"""A longer line is split into fragments, so that a part of it can be kept."""
MAX_UNIT_LINES = 30

_MAX_FILLED_GAP_CHARACTERS = 30
"""A gap this short costs no more than its marker, and is shown instead."""
_MAX_WRAPPED_LINES = 12
_MAX_STATUS_LINES = 4
_MAX_STATUS_CHARACTERS = 160
_NOTICE_SALIENCE = 0.3
_MIN_NUMBERED_LINES = 3
_MIN_NUMBERED_SHARE = 0.6
_MIN_CONSECUTIVE_SHARE = 0.9

_LINE = re.compile(r"[^\n]*\n|[^\n]+")
# The forms of `cat -n`, `nl`, `grep -n` and the read tools of agents: `12<tab>`, `12→`, `12 | `, `12: ` and `L12: `.
_LINE_NUMBER = re.compile(r" {0,8}L?(\d{1,8})(?:\t|→| ?[|│] ?|: ?|\r?$)")
_STATUS_LINE = re.compile(r"</?[\w-]+>\s*$|[\w\[(<=*✓✗].* .*[^;{},\s]\s*$")


@dataclass(frozen=True, slots=True)
class Lines:
    """The lines of a text, each with its line break."""

    printed: Sequence[str]
    contents: Sequence[str]
    """The lines without their line numbers."""
    numbers: Sequence[int | None] | None = None
    """The number that each line is printed with. None if the text is not a numbered listing."""


def parse_lines(text: str) -> Lines:
    """Return the lines of `text`, and their numbers if most of them are numbered consecutively."""
    printed = _LINE.findall(text)
    if not _LINE_NUMBER.match(printed[len(printed) // 2]) and not _LINE_NUMBER.match(printed[len(printed) // 3]):
        return Lines(printed, printed)
    matches = list(map(_LINE_NUMBER.match, printed))
    numbers = [int(match.group(1)) if match else None for match in matches]
    present = [number for number in numbers if number is not None]
    consecutive_count = 1 + sum(second == first + 1 for first, second in pairwise(present))
    is_listing = len(present) >= max(_MIN_NUMBERED_LINES, _MIN_NUMBERED_SHARE * len(printed))
    if not is_listing or consecutive_count < _MIN_CONSECUTIVE_SHARE * len(present):
        return Lines(printed, printed)
    contents = [line[match.end() :] if match else line for line, match in zip(printed, matches, strict=True)]
    return Lines(printed, contents, numbers)


class LinePart:
    """Lines that are kept verbatim. The line at index `i` is the piece `pieces[i]`."""

    def __init__(self, structure: Structure, lines: Lines, *, states_line_ranges: bool = False) -> None:
        self._structure = structure
        self._lines = lines
        self._states_line_ranges = states_line_ranges
        self.pieces = structure.add_pieces(lines.printed)
        self.summaries: list[Part] = []
        """What is rendered after the lines. A summary may render as the empty string."""
        self._continuations: dict[int, range] = {}
        """For a long line, the fragments that follow the first, which is its piece."""
        for piece, line in zip(self.pieces, lines.printed, strict=True):
            if len(line) > LONG_LINE_CHARACTERS:
                self._split_long_line(piece, line)

    def _split_long_line(self, piece: int, line: str) -> None:
        from windowfit.fitting.text.shortening.fragments import split_fragments

        structure = self._structure
        structure.pieces[piece], *fragments = split_fragments(line)
        self._continuations[piece] = structure.add_pieces(fragments)
        for position, fragment in enumerate(self._continuations[piece], len(self.pieces)):
            structure.dependencies[fragment] = (piece,)
            structure.units.append(Unit(range(fragment, fragment + 1), position))

    def add_units(self, start: int, stop: int, heading: int | None = None, fill_order: int | None = None) -> None:
        """Add the lines from `start` to `stop` as a unit, or as several if they exceed `MAX_UNIT_LINES`."""
        heading_piece = None if heading is None else self.pieces[heading]
        for unit_start in range(start, stop, MAX_UNIT_LINES):
            pieces = self.pieces[unit_start : min(unit_start + MAX_UNIT_LINES, stop)]
            order = unit_start if fill_order is None else fill_order + unit_start - start
            self._structure.units.append(Unit(pieces, order, heading_piece))

    def set_parent(self, index: int, parent_index: int) -> None:
        """Make the line at `index` depend on the one at `parent_index`."""
        self._structure.dependencies[self.pieces[index]] = (self.pieces[parent_index],)

    def join_wrapped_lines(self, unfinished: re.Pattern[str], continued: re.Pattern[str]) -> None:
        """Make a line that matches `unfinished` and a next line that matches `continued` depend on each other."""
        contents = self._lines.contents
        run_length = 0
        for index in range(1, len(contents)):
            is_wrapped = continued.match(contents[index]) and unfinished.match(contents[index - 1])
            run_length = run_length + 1 if is_wrapped else 0
            if 0 < run_length < _MAX_WRAPPED_LINES:
                self._structure.add_dependencies(self.pieces[index], [self.pieces[index - 1]])
                self._structure.add_dependencies(self.pieces[index - 1], [self.pieces[index]])

    def add_status_lines(self) -> None:
        """Mark the lines that a tool added around its output: a status line, a notice or a wrapping tag."""
        printed = self._lines.printed
        numbers = self._lines.numbers
        indexes = [index for index in range(len(printed))[-2 * _MAX_STATUS_LINES :] if printed[index].strip()]
        for index in reversed(indexes[-_MAX_STATUS_LINES:]):
            is_content = self.pieces[index] in self._structure.dependencies or (numbers and numbers[index] is not None)
            if is_content:
                break
            if is_status_line(printed[index]):
                self._structure.status.append(self.pieces[index])
            elif numbers:  # A long notice after a listing may say that the tool has cut it off.
                self._structure.highlights.append(Highlight(_NOTICE_SALIENCE, [self.pieces[index]]))
            else:
                break
        self._structure.outline.append((0, self.pieces[:1]))

    def render_excerpt(self, selection: PieceSelection) -> str:
        return self.render_lines(selection, notes={})

    def render_lines(self, selection: PieceSelection, notes: Mapping[int, str]) -> str:
        """Return the selected lines, each followed by its entry in `notes`, and then the summaries."""
        texts = self._structure.pieces
        output = []
        for is_selected, run in iter_runs(self.pieces, selection):
            if not is_selected and not self._is_short_gap(run):
                output.append(self._format_gap(run.start - self.pieces.start, run.stop - self.pieces.start))
                continue
            for piece in run:
                output.append(texts[piece])
                if piece in self._continuations:
                    output.append(self._render_continuation(piece, selection))
                if piece in notes:
                    output.append(notes[piece] if output[-1].endswith("\n") else f"\n{notes[piece]}")
        summaries = [summary.render_excerpt(selection) for summary in self.summaries]
        return "\n".join(["".join(output).removesuffix("\n"), *filter(None, summaries)])

    def condense_text(self) -> str:
        return "".join(self._lines.printed)

    def _is_short_gap(self, run: range) -> bool:
        if len(run) > _MAX_FILLED_GAP_CHARACTERS:
            return False
        contents = self._lines.contents[run.start - self.pieces.start : run.stop - self.pieces.start]
        return sum(len(content.strip()) + 1 for content in contents) <= _MAX_FILLED_GAP_CHARACTERS

    def _format_gap(self, start: int, stop: int) -> str:
        if stop - start == 1:
            return "[… 1 line omitted]\n"
        if self._states_line_ranges and self._lines.numbers is None:
            # The text may start anywhere in its file, so these are not necessarily the file's line numbers.
            return f"[… output lines {start + 1}-{stop} omitted]\n"
        return f"[… {stop - start} lines omitted]\n"

    def _render_continuation(self, piece: int, selection: PieceSelection) -> str:
        texts = self._structure.pieces
        output = []
        for is_selected, run in iter_runs(self._continuations[piece], selection):
            if is_selected:
                output += texts[run.start : run.stop]
            else:
                output.append(f"[… {sum(map(len, texts[run.start : run.stop]))} characters omitted]")
                if texts[run[-1]].endswith("\n"):
                    output.append("\n")
        return "".join(output)


def is_status_line(line: str) -> bool:
    """Return whether `line` is short, is not indented, and is a tag or does not end as a line of code does."""
    return len(line) <= _MAX_STATUS_CHARACTERS and bool(_STATUS_LINE.match(line))
