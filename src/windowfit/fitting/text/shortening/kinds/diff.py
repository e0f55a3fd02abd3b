"""Unified diffs, also with commit headers. A changed line always comes with the headers of its hunk and its file."""

import re
from collections import Counter
from collections.abc import Sequence

from windowfit.fitting.text.shortening.lines import LinePart, Lines
from windowfit.fitting.text.shortening.structure import Highlight, PieceSelection, Structure

_MAX_HUNK_LINES = 16
"""A longer hunk is divided between its changes."""
_TRAILING_CONTEXT_LINES = 2
_MIN_MECHANICAL_SHARE = 0.7
_MIN_REPEATS = 3
_UNIQUE_CHANGE_SALIENCE = 0.6

_FILE_STATUS = ("new file", "deleted file", "rename ", "Binary files")
_DIGITS = re.compile(r"\d+")


class _DiffSummary:
    def __init__(self, file_pieces: Sequence[int], change_pieces: Sequence[int]) -> None:
        self._file_pieces = file_pieces
        self._change_pieces = change_pieces

    def render_excerpt(self, selection: PieceSelection) -> str:
        omitted_files = sum([piece not in selection for piece in self._file_pieces])
        omitted_changes = sum([piece not in selection for piece in self._change_pieces])
        if not omitted_changes:
            return ""
        files = f" and {omitted_files} of {len(self._file_pieces)} files" if omitted_files else ""
        return f"[{omitted_changes} of {len(self._change_pieces)} changed lines{files} omitted]"

    def condense_text(self) -> str:
        return ""


class _DiffSplitter:
    """Reads a diff line by line. All attributes are indexes of lines."""

    def __init__(self, structure: Structure, lines: Lines) -> None:
        self._structure = structure
        self._contents = lines.contents
        self.part = LinePart(structure, lines)
        self.files: list[int] = []
        self.changes: list[int] = []
        self._commit: int | None = None
        self._file: int | None = None
        self._hunk: int | None = None
        self._unit_start = 0

    def read_line(self, index: int) -> None:
        line = self._contents[index]
        if line.startswith("commit "):
            self.finish_unit(index)
            self._commit = index
            self._file = self._hunk = None
            self._structure.outline.append((1, [self.part.pieces[index]]))
        elif line.startswith("diff ") or self._starts_plain_header(index):
            self._start_file(index)
        elif line.startswith("@@"):
            self.finish_unit(index)
            self._hunk = index
            self._set_parent(index, self._file)
        elif self._hunk is None:
            self._read_header_line(index)
        elif line.startswith(("+", "-", " ", "\\")) or line.isspace():
            self._read_hunk_line(index)
        else:
            self.finish_unit(index)
            self._commit = self._file = self._hunk = None

    def finish_unit(self, stop: int) -> None:
        # Filling by the position within a file gives each file its first hunk before any gets its second.
        self.part.add_units(self._unit_start, stop, self._file, self._unit_start - (self._file or 0))
        self._unit_start = stop

    def _starts_plain_header(self, index: int) -> bool:
        if not self._contents[index].startswith("--- ") or (self._file is not None and self._hunk is None):
            return False
        return "".join(self._contents[index + 1 : index + 2]).startswith("+++ ")

    def _start_file(self, index: int) -> None:
        self.finish_unit(index)
        self._file = index
        self._hunk = None
        self.files.append(index)
        self._set_parent(index, self._commit)
        self._structure.outline.append((1, [self.part.pieces[index]]))

    def _read_header_line(self, index: int) -> None:
        self._set_parent(index, self._commit if self._file is None else self._file)
        line = self._contents[index]
        is_new_name = self._file == index - 1 and line.startswith("+++ ")
        if self._file is not None and (is_new_name or line.startswith(_FILE_STATUS)):
            self._structure.add_dependencies(self.part.pieces[self._file], [self.part.pieces[index]])

    def _read_hunk_line(self, index: int) -> None:
        self._set_parent(index, self._hunk)
        if self._contents[index].startswith(("+", "-")):
            self.changes.append(index)
            return
        follows_change = bool(self.changes) and index - self.changes[-1] == _TRAILING_CONTEXT_LINES + 1
        if follows_change and index - self._unit_start >= _MAX_HUNK_LINES:
            self.finish_unit(index)

    def _set_parent(self, index: int, parent: int | None) -> None:
        if parent is not None:
            self.part.set_parent(index, parent)


def split_diff(structure: Structure, lines: Lines) -> LinePart:
    splitter = _DiffSplitter(structure, lines)
    for index in range(len(lines.contents)):
        splitter.read_line(index)
    splitter.finish_unit(len(lines.contents))
    part = splitter.part
    pieces = part.pieces

    # Among mechanical changes, such as a rename, those that occur once deserve attention.
    templates = [_DIGITS.sub("0", lines.contents[index]) for index in splitter.changes]
    counts = Counter(templates)
    if sum(count for count in counts.values() if count >= _MIN_REPEATS) >= _MIN_MECHANICAL_SHARE * len(templates):
        structure.highlights += [
            Highlight(_UNIQUE_CHANGE_SALIENCE, pieces[index - 1 : index + 2])
            for index, template in zip(splitter.changes, templates, strict=True)
            if counts[template] == 1
        ]
    file_pieces = [pieces[index] for index in splitter.files]
    part.summaries.append(_DiffSummary(file_pieces, [pieces[index] for index in splitter.changes]))
    return part
