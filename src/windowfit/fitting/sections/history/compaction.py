"""Shrinks the old turns in place, where that keeps more than a digest of them would."""

from windowfit.fitting.conversation.actions import MAX_ACKNOWLEDGEMENT_CHARACTERS, Action, find_actions
from windowfit.fitting.conversation.index import get_byte_size
from windowfit.fitting.conversation.transcript import Transcript, get_result_text
from windowfit.fitting.conversation.turns import BYTES_PER_TOKEN, Conversation
from windowfit.fitting.sections.history.shortening import ShortenedTexts, add_reference, iter_results, shorten_turns
from windowfit.messages import ToolResult

_DUPLICATE_MARKER = "[omitted: a later result has the same text]"
_OUTDATED_MARKER = "[omitted: the file was written again later]"
_MIN_WASTE_SHARE = 0.5
"""Removing less would not move the prefix by a whole step, and each move is billed."""
_MAX_TEXT_SHARE = 0.5
_MAX_KEPT_RESULT_SHARE = 0.3
_MIN_TOKENS_PER_RESULT = 200
"""Below this, the digest, which ranks values across all results, keeps more than an excerpt of each."""


def remove_waste(conversation: Conversation, stop_turn: int) -> ShortenedTexts | None:
    """Replace the copies and the outdated reads before `stop_turn`. Return None unless they are most of those turns."""
    if sum(conversation.result_sizes.values()) < _MIN_WASTE_SHARE * conversation.offsets[stop_turn]:
        return None
    transcript = conversation.get_dropped_transcript(stop_turn)
    markers: dict[int, dict[str, str]] = {}
    later_results = set()
    rewritten_paths: set[str] = set()
    for action in reversed(find_actions(transcript)):
        if not action.has_failed:
            rewritten_paths.update(edit.path for edit in action.shape.edits if edit.is_whole_file)
        if action.result is None or action.result_row is None or action.is_acknowledged:
            continue
        index = transcript.indexes[action.result_row]
        if (action.result, index) in later_results:
            continue
        if action.result in later_results:
            marker = _DUPLICATE_MARKER
        elif action.shape.is_read and action.shape.paths[0] in rewritten_paths:
            marker = _OUTDATED_MARKER
        else:
            later_results |= {action.result, (action.result, index)}
            continue
        # The transcript may hold a result in another form than its message does.
        for result in conversation.messages[index].parts:
            if isinstance(result, ToolResult) and get_result_text(result) == action.result:
                for text in (item for item in result.content if isinstance(item, str)):
                    markers.setdefault(index, {})[text] = add_reference(conversation, index, text, marker)
    removed_bytes = sum(get_byte_size(text) for texts in markers.values() for text in texts)
    return markers if removed_bytes >= _MIN_WASTE_SHARE * conversation.offsets[stop_turn] else None


def shorten_old_results(conversation: Conversation, stop_turn: int, max_tokens: int) -> ShortenedTexts | None:
    """Shorten the results before `stop_turn`, so that the unpinned turns there take about `max_tokens`.

    Return None if the rest of those turns is too large, or if they work on files, whose latest text the digest keeps.
    """
    runs = list(conversation.iter_unpinned_runs(0, stop_turn))
    total_bytes = sum(conversation.offsets[stop] - conversation.offsets[first] for first, stop in runs)
    stop_index = conversation.starts[stop_turn]
    result_bytes = sum(size for index, size in conversation.result_sizes.items() if index < stop_index)
    text_tokens = (total_bytes - result_bytes) // BYTES_PER_TOKEN
    if not result_bytes or text_tokens > _MAX_TEXT_SHARE * max_tokens:
        return None
    if _needs_digest(conversation.get_dropped_transcript(stop_turn)):
        return None
    result_tokens = min(max_tokens - text_tokens, int(_MAX_KEPT_RESULT_SHARE * result_bytes / BYTES_PER_TOKEN))
    turns = [turn for first, stop in runs for turn in range(first, stop)]
    texts = [text for turn in turns for _, text in iter_results(conversation, turn)]
    if result_tokens < _MIN_TOKENS_PER_RESULT * sum(len(text) > MAX_ACKNOWLEDGEMENT_CHARACTERS for text in texts):
        return None
    return shorten_turns(conversation, turns, result_tokens, is_results_only=True) or None


def _needs_digest(transcript: Transcript) -> bool:
    def has_lasting_result(action: Action) -> bool:
        return bool(action.shape.paths) or action.loads_instructions

    return any(map(has_lasting_result, find_actions(transcript)))
