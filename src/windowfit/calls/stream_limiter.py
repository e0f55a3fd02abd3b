"""Applies `stream_cap`: counts a stream's output as it arrives, in time linear in its length."""

from bisect import bisect_right
from collections.abc import Callable

from windowfit.counting import TokenCounter

_MAX_TAIL_CHARACTERS = 256
_WORD_SEARCH_CHARACTERS = 128
_UNSPACED_TAIL_CHARACTERS = 32
_MAX_BYTES_PER_CHARACTER = 4
# A server that honours the output limit must not be cut short because the count is an estimate.
_ESTIMATE_TOLERANCE = 1.25


class StreamLimiter:
    """Limits a stream to `max_tokens`.

    Events split words anywhere, so their counts cannot be summed. Text is counted only when it might exceed the limit.
    """

    def __init__(self, max_tokens: int, count_tokens: Callable[[str], int]) -> None:
        self._remaining_tokens = max_tokens
        self._count_tokens = count_tokens
        self._tail: list[str] = []
        """The text that is not yet deducted from `_remaining_tokens`."""
        self._tail_upper_bound = 0
        """An upper bound on the tokens of `_tail`: no token is shorter than a byte."""

    def consume_text(self, text: str) -> int:
        """Add `text` to the stream, and return how many of its characters are within the limit."""
        self._tail_upper_bound += len(text) if text.isascii() else _MAX_BYTES_PER_CHARACTER * len(text)
        if self._tail_upper_bound <= self._remaining_tokens:
            self._tail.append(text)
            return len(text)
        prefix = self._deduct_tail("".join(self._tail))
        self._tail = [prefix, text]
        self._tail_upper_bound = self._count_tokens(prefix + text)
        if self._tail_upper_bound <= self._remaining_tokens:
            return len(text)
        return bisect_right(
            range(1, len(text)), self._remaining_tokens, key=lambda end: self._count_tokens(prefix + text[:end])
        )

    def _deduct_tail(self, tail: str) -> str:
        """Deduct a long `tail` up to its last word, which may still grow. Return the part that was not deducted."""
        if len(tail) <= _MAX_TAIL_CHARACTERS:
            return tail
        space_index = tail.rfind(" ", len(tail) - _WORD_SEARCH_CHARACTERS)
        last_word = tail[space_index:] if space_index > 0 else tail[-_UNSPACED_TAIL_CHARACTERS:]
        self._remaining_tokens -= self._count_tokens(tail) - self._count_tokens(last_word)
        return last_word


def create_stream_limiter(
    stream_cap: int | str | None, output_limit: int | None, counter: TokenCounter, previous_text: str = ""
) -> StreamLimiter | None:
    """Return the limiter for one round, or None if it has no cap.

    An integer `stream_cap` also covers `previous_text`, the output of earlier rounds. `"limit"` means `output_limit`.
    """
    if isinstance(stream_cap, int):
        max_tokens = max(stream_cap - counter.count_estimate(previous_text), 0)
    elif stream_cap and output_limit:
        max_tokens = output_limit if counter.count_text("").exact else round(output_limit * _ESTIMATE_TOLERANCE)
    else:
        return None
    return StreamLimiter(max_tokens, counter.count_estimate)
