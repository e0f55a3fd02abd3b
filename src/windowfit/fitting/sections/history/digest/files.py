"""The latest text of the files that the agent is working on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from windowfit.fitting.conversation.actions import Action
from windowfit.fitting.conversation.file_texts import FileText, Segment, reconstruct_file, remove_shown_text
from windowfit.fitting.sections.history.digest.draft import DigestDraft
from windowfit.fitting.text.markup import GAP_MARKER, escape_markup, format_label

_MAX_FILES = 24
_HALF_LIFE_STEPS = 12
"""A file, or a region of it, that has not been touched for this many calls counts half."""
_UNEDITED_FILE_WEIGHT = 0.6
_WRITTEN_FILE_WEIGHT = 0.4
_EDITED_REGION_WEIGHT = 2.0
_SIZE_EXPONENT = 0.4
"""The next edit is less likely to hit any one line of a long read than of a short one."""
_TYPICAL_SEGMENT_CHARACTERS = 2000
_MIN_CHUNK_CHARACTERS = 400
_MAX_CHUNK_CHARACTERS = 1500
_LABEL_TOKENS = 30
_GAP_TOKENS = 2
_MAX_REJECTIONS = 4
_MIN_DISTINCTIVE_CHARACTERS = 20


class _Chunk(NamedTuple):
    score: float
    path: str
    segment_index: int
    chunk_index: int
    text: str


def add_file_texts(draft: DigestDraft) -> None:
    """Add the regions of recently read and edited files that the next edit is most likely to quote."""
    steps_by_path = defaultdict[str, list[tuple[int, Action]]](list)
    for step, action in enumerate(draft.actions):
        is_file_read = action.shape.is_read and "." in action.shape.paths[0].rpartition("/")[2]  # Not a directory.
        has_text = action.shape.edits or (is_file_read and not action.is_acknowledged)
        if has_text and action.result_row is not None and action.result_row not in draft.entries:
            for path in action.shape.paths:
                steps_by_path[path].append((step, action))
    step_count = len(draft.actions) + len(draft.following_actions)
    last_steps = {path: steps[-1][0] for path, steps in steps_by_path.items()}
    later_actions = defaultdict[str, list[Action]](list)
    for step, action in enumerate(draft.following_actions, len(draft.actions)):
        for path in action.shape.paths:
            later_actions[path].append(action)
            if path in last_steps:
                last_steps[path] = step
    chunks_by_path = {}
    for path in sorted(last_steps, key=lambda path: -last_steps[path])[:_MAX_FILES]:
        file = reconstruct_file(path, steps_by_path[path])
        remove_shown_text(file, later_actions[path])
        for action in later_actions[path]:
            file.edited_texts += [(last_steps[path], edit.old_text or "") for edit in action.shape.edits]
        chunks_by_path[path] = list(_iter_chunks(file, last_steps[path], step_count))

    chosen = _choose_chunks(draft, [chunk for chunks in chunks_by_path.values() for chunk in chunks])
    for path in dict.fromkeys(chunk.path for chunk in chosen):
        _, action = steps_by_path[path][-1]
        assert action.result_row is not None
        kept = [chunk for chunk in chosen if chunk.path == path]
        other_files = draft.entries.get(action.result_row)  # One patch can change several files.
        while kept:
            text = _format_file(path, chunks_by_path[path], set(kept))
            if draft.add_entry(action.result_row, f"{other_files}\n{text}" if other_files else text):
                break
            kept.pop()


def _choose_chunks(draft: DigestDraft, chunks: Sequence[_Chunk]) -> list[_Chunk]:
    chosen = []
    opened_paths = set()
    available_tokens = draft.available_tokens
    rejected_count = 0
    for chunk in sorted(chunks, key=lambda chunk: -chunk.score):
        cost = draft.count_entry(chunk.text) + _GAP_TOKENS + (0 if chunk.path in opened_paths else _LABEL_TOKENS)
        if cost <= available_tokens:
            chosen.append(chunk)
            opened_paths.add(chunk.path)
            available_tokens -= cost
        else:
            rejected_count += 1
            if rejected_count >= _MAX_REJECTIONS:
                break
    return chosen


def _iter_chunks(file: FileText, last_step: int, step_count: int) -> Iterator[_Chunk]:
    """Yield the chunks of `file` in the order of its lines, where that is known."""

    def get_recency(step: int) -> float:
        return 1 / (1 + (step_count - step) / _HALF_LIFE_STEPS)

    edit_steps = {
        line: step
        for step, text in file.edited_texts
        for line in text.split("\n")
        if len(line.strip()) >= _MIN_DISTINCTIVE_CHARACTERS
    }
    file_weight = get_recency(last_step) * (1 if file.edited_texts else _UNEDITED_FILE_WEIGHT)
    is_written_once = [text.strip("\n") for _, text in file.edited_texts] == [segment.text for segment in file.segments]
    if is_written_once and [segment.first_line for segment in file.segments] == [1]:
        file_weight *= _WRITTEN_FILE_WEIGHT
        edit_steps = {}
    segments = sorted(file.segments, key=lambda segment: (segment.first_line is None, segment.first_line or 0))
    for segment_index, segment in enumerate(segments):
        size_weight = (1 + len(segment.text) / _TYPICAL_SEGMENT_CHARACTERS) ** -_SIZE_EXPONENT
        for chunk_index, lines in enumerate(_split_segment(segment)):
            weight = get_recency(segment.step) * size_weight
            if steps := [edit_steps[line] for line in lines if line in edit_steps]:
                weight += _EDITED_REGION_WEIGHT * get_recency(max(steps))
            yield _Chunk(file_weight * weight, file.path, segment_index, chunk_index, "\n".join(lines))


def _split_segment(segment: Segment) -> Iterator[list[str]]:
    """Split at blank lines, which usually separate definitions and paragraphs."""
    lines: list[str] = []
    length = 0
    for line in segment.text.split("\n"):
        lines.append(line)
        length += len(line) + 1
        if length >= (_MAX_CHUNK_CHARACTERS if line.strip() else _MIN_CHUNK_CHARACTERS):
            yield lines
            lines, length = [], 0
    if lines:
        yield lines


def _format_file(path: str, chunks: Sequence[_Chunk], kept: set[_Chunk]) -> str:
    pieces: list[str] = []
    for position, chunk in enumerate(chunks):
        follows_gap = chunk not in kept or (position and chunk.chunk_index == 0)
        if follows_gap and pieces[-1:] != [GAP_MARKER]:
            pieces.append(GAP_MARKER)
        if chunk in kept:
            pieces.append(chunk.text)
    return format_label(f"excerpts of {path} as it was at this point") + "\n" + escape_markup("\n".join(pieces))
