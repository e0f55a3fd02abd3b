"""Reconstructs the latest known text of each file from the reads and the edits of a transcript."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from windowfit.fitting.conversation.actions import Action
from windowfit.fitting.conversation.arguments import TextEdit
from windowfit.fitting.conversation.numbered_lines import remove_line_numbers

_MIN_DISTINCTIVE_CHARACTERS = 12
_MAX_STEPS = 300
_MAX_SEGMENTS = 24
"""Older steps and segments of a file are forgotten, which keeps the reconstruction linear in the number of calls."""
_MAX_REPLACEMENT_CHARACTERS = 100_000
"""A segment is forgotten if one edit writes more into it at several positions. Such edits can double it each time."""


@dataclass(slots=True)
class Segment:
    """Consecutive lines of a file."""

    text: str
    step: int
    """The position, among the actions, of the call that last showed or changed these lines."""
    first_line: int | None = None


@dataclass(slots=True)
class FileText:
    path: str
    segments: list[Segment] = field(default_factory=list)
    """Oldest first. No two overlap, as far as their content shows."""
    edited_texts: list[tuple[int, str]] = field(default_factory=list)
    """The new text of each edit, with its step."""


def reconstruct_file(path: str, steps: Sequence[tuple[int, Action]]) -> FileText:
    """Return what `steps`, the actions on `path` with their positions, show of the file after the last of them."""
    file = FileText(path)
    for step, action in steps[-_MAX_STEPS:]:
        if action.shape.edits and not action.has_failed:
            for edit in action.shape.edits:
                if edit.path == path:
                    _apply_edit(file, edit, step)
            if numbered := _parse_numbered_lines(action.result or "", step):  # Many editors echo the changed region.
                _add_segment(file, numbered)
        elif action.shape.is_read and action.result and not action.is_acknowledged:
            _add_segment(file, _parse_numbered_lines(action.result, step) or Segment(action.result.strip("\n"), step))
    return file


def remove_shown_text(file: FileText, later_actions: Sequence[Action]) -> None:
    """Remove from `file` what `later_actions`, which are sent verbatim, show again or overwrite."""
    for segment in reconstruct_file(file.path, list(enumerate(later_actions))).segments:
        _remove_overlap(file, segment.text)
    for action in later_actions:
        if not action.has_failed and any(edit.is_whole_file for edit in action.shape.edits):
            file.segments = []


def _parse_numbered_lines(result: str, step: int) -> Segment | None:
    """Return the lines without their numbers, which edits outdate, or None if `result` does not number its lines."""
    if numbered := remove_line_numbers(result):
        text, first_line = numbered
        return Segment(text, step, first_line)
    return None


def _apply_edit(file: FileText, edit: TextEdit, step: int) -> None:
    file.edited_texts.append((step, edit.new_text))
    if edit.is_whole_file:
        file.segments = [Segment(edit.new_text.strip("\n"), step, 1)]
        return
    if edit.old_text:
        matches = [segment for segment in file.segments if edit.old_text in segment.text]
        for segment in matches:
            match_count = segment.text.count(edit.old_text)
            if match_count > 1 and match_count * len(edit.new_text) > _MAX_REPLACEMENT_CHARACTERS:
                file.segments.remove(segment)
            else:
                segment.text = segment.text.replace(edit.old_text, edit.new_text)
        if matches:
            return
        _remove_overlap(file, edit.old_text)
    if edit.new_text.strip():
        _add_segment(file, Segment(edit.new_text.strip("\n"), step))


def _add_segment(file: FileText, segment: Segment) -> None:
    _remove_overlap(file, segment.text)
    file.segments = [*file.segments[-_MAX_SEGMENTS:], segment]


def _remove_overlap(file: FileText, text: str) -> None:
    """Remove from each segment the region that `text` shows again: from the first to the last line that they share."""
    newer_lines = {line for line in text.split("\n") if len(line.strip()) >= _MIN_DISTINCTIVE_CHARACTERS}
    segments = []
    for segment in file.segments:
        lines = segment.text.split("\n")
        shared = _find_shared_region(lines, newer_lines)
        if not shared:
            segments.append(segment)
            continue
        for start, stop in ((0, shared.start), (shared.stop, len(lines))):
            remainder = "\n".join(lines[start:stop]).strip("\n")
            if len(remainder.strip()) >= _MIN_DISTINCTIVE_CHARACTERS:
                first_line = None if segment.first_line is None else segment.first_line + start
                segments.append(Segment(remainder, segment.step, first_line))
    file.segments = segments


def _find_shared_region(lines: Sequence[str], newer_lines: set[str]) -> range:
    """Return the range of `lines` in which those of `newer_lines` most outnumber the others."""
    best, best_score = range(0), 1
    start, score = 0, 0
    for position, line in enumerate(lines):
        if line in newer_lines:
            if score <= 0:
                start, score = position, 0
            score += 1
            if score > best_score or (score == len(newer_lines) and not best):
                best, best_score = range(start, position + 1), score
        elif len(line.strip()) >= _MIN_DISTINCTIVE_CHARACTERS:
            score -= 1
    return best
