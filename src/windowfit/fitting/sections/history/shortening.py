"""Makes turns smaller in place, by shortening their tool results and the texts that the user pasted.

What the model wrote is never edited: it would imitate a marker in its own replies and call arguments.
"""

from collections.abc import Iterable, Iterator

from windowfit.fitting.conversation.arguments import call_shapes
from windowfit.fitting.conversation.index import get_byte_size
from windowfit.fitting.conversation.turns import Conversation, iter_result_texts
from windowfit.fitting.references import MAX_REFERENCE_TOKENS, attach_reference, format_text_reference
from windowfit.fitting.text.shortening import shorten_text
from windowfit.messages import ToolCall, get_texts

type ShortenedTexts = dict[int, dict[str, str]]
"""For a message index, each of its texts that is shortened, with the shorter text."""

_QUERY_EDGE_CHARACTERS = 400
_MAX_QUERY_PARTS = 8
_MAX_BYTES_PER_TOKEN = 32
"""A text with more bytes than this for each available token is shortened whatever its count, so it is not tokenised."""


def shorten_turns(
    conversation: Conversation, turns: Iterable[int], max_tokens: int, is_results_only: bool = False
) -> ShortenedTexts:
    """Return the replacements that bring `turns` to `max_tokens`, or as near as possible.

    With `is_results_only`, `max_tokens` applies to the results alone.
    Small texts stay whole, and large ones share the rest.
    """
    turns, counter = list(turns), conversation.counter
    texts = [pair for turn in turns for pair in iter_results(conversation, turn)]
    if not is_results_only:
        texts += [pair for turn in turns for pair in _iter_user_texts(conversation, turn)]
    sizes = {
        text: counter.count_upper_bound(text)
        if get_byte_size(text) < _MAX_BYTES_PER_TOKEN * max_tokens
        else 2 * max_tokens
        for _, text in texts
    }
    if not is_results_only:
        blanked: ShortenedTexts = {}
        for index, text in texts:
            blanked.setdefault(index, {})[text] = "x"
        max_tokens -= sum(conversation.count_turns(turn, turn + 1, blanked) for turn in turns)
    share = _get_fair_share((sizes[text] for _, text in texts), max_tokens)
    excerpt_tokens = max(share - MAX_REFERENCE_TOKENS, 0) if conversation.has_references else share
    queries: dict[int, str] = {}
    shortened: ShortenedTexts = {}
    for index, text in texts:
        if sizes[text] > share or max_tokens <= 0:
            turn = conversation.find_turn(index)
            if turn not in queries:
                queries[turn] = _build_query(conversation, turn) if index in conversation.result_sizes else ""
            shorter_text = shorten_text(
                text,
                excerpt_tokens,
                counter,
                queries[turn],
                _find_source_name(conversation, turn),
                conversation.excerpt_scorer,
            )
            shorter_text = add_reference(conversation, index, text, shorter_text)
            if len(shorter_text) < len(text):
                shortened.setdefault(index, {})[text] = shorter_text
    return shortened


def add_reference(conversation: Conversation, message_index: int, text: str, excerpt: str) -> str:
    """Return `excerpt`, which replaces `text` in a message, with a reference to `text` if the model can resolve one."""
    if not conversation.has_references or excerpt == text:
        return excerpt
    return attach_reference(excerpt, format_text_reference(conversation.messages[message_index], message_index, text))


def format_query_line(text: str) -> str:
    """Return `text` as one item of a query for `shorten_text`. A long text often asks its question at the end."""
    if len(text) > 2 * _QUERY_EDGE_CHARACTERS:
        text = f"{text[:_QUERY_EDGE_CHARACTERS]} {text[-_QUERY_EDGE_CHARACTERS:]}"
    return " ".join(text.split())


def _get_fair_share(sizes: Iterable[int], max_tokens: int) -> int:
    """Return the highest cap at which `sizes` sum to at most `max_tokens`. Sizes below the cap are not reduced."""
    ordered = sorted(sizes)
    for index, size in enumerate(ordered):
        if size * (len(ordered) - index) > max_tokens:
            return max(max_tokens, 0) // (len(ordered) - index)
        max_tokens -= size
    return ordered[-1] if ordered else 0


def _find_source_name(conversation: Conversation, turn: int) -> str:
    """Return the path of the file that `turn` reads, if it makes no other call."""
    match [call_shapes[call.arguments] for call in conversation.get_calls(turn)]:
        case [shape] if shape.is_read:
            return shape.paths[0]
    return ""


def iter_results(conversation: Conversation, turn: int) -> Iterator[tuple[int, str]]:
    """Yield each result text of `turn` that may be shortened, with its message index."""
    for index in conversation.get_message_range(turn):
        if index in conversation.result_sizes and index not in conversation.protected_indexes:
            message = conversation.messages[index]
            other_texts = get_texts(message)  # A replacement applies to every equal text of its message.
            yield from ((index, text) for text in iter_result_texts([message]) if text not in other_texts)


def _iter_user_texts(conversation: Conversation, turn: int) -> Iterator[tuple[int, str]]:
    if not conversation.is_pinned(turn):
        for index in conversation.get_message_range(turn):
            if conversation.messages[index].role in ("user", "system"):
                yield from ((index, text) for text in get_texts(conversation.messages[index]))


def _build_query(conversation: Conversation, turn: int) -> str:
    """Return what the results of `turn` were fetched for. Later messages are ignored, so the excerpt is stable."""
    parts = []
    for index in conversation.get_message_range(turn):
        message = conversation.messages[index]
        if message.role == "assistant":
            parts += get_texts(message)
            parts += [part.arguments for part in message.parts if isinstance(part, ToolCall)]
    request_index = conversation.find_request(turn)
    if request_index is not None:
        parts += get_texts(conversation.messages[request_index])
    return "\n".join(map(format_query_line, parts[-_MAX_QUERY_PARTS:]))
