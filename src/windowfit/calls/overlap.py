"""Removes the text that a continuation repeats from the reply so far, and detects a model that loops."""

_MIN_ANCHOR_CHARACTERS = 30
_MAX_ANCHOR_CHARACTERS = 240
# How far into a round the anchor may start, after a preamble such as "Sure, here is the rest".
_MAX_PREAMBLE_CHARACTERS = 160
# A match of this length with earlier text is not a coincidence.
_CONCLUSIVE_MATCH_CHARACTERS = 240
_MIN_REPEAT_CHARACTERS = 40
_MIN_OVERLAP_BYTES = 5
_MIN_PREFILL_OVERLAP_BYTES = 12
# A candidate overlap is compared on this many characters before it is copied in full.
_PREFILTER_CHARACTERS = 16
# The buffer is examined at geometrically growing lengths, which keeps the total time linear.
_BUFFER_GROWTH_FACTOR = 1.25


def get_anchor(previous_text: str) -> str:
    """Return the last words of `previous_text`, which the model is asked to repeat first.

    Chat models drop leading white space. Repeating the anchor restores the white space at the join.
    """
    text = previous_text.rstrip()
    length = _MIN_ANCHOR_CHARACTERS
    while length < min(len(text), _MAX_ANCHOR_CHARACTERS) and text.find(text[-length:]) < len(text) - length:
        length *= 2
    space_index = text.rfind(" ", max(len(text) - 2 * length, 0), max(len(text) - length, 0))
    anchor = text[space_index + 1 :] if space_index >= 0 else text[-length:]
    return anchor.lstrip()


def is_repetition(previous_text: str, new_text: str) -> bool:
    """Return whether `new_text` is blank, or ends with a passage that occurs earlier in the reply."""
    if not new_text.strip():
        return True
    ending = new_text[-_CONCLUSIVE_MATCH_CHARACTERS:]
    return len(ending) >= _MIN_REPEAT_CHARACTERS and ending in (previous_text + new_text)[: -len(ending)]


class OverlapRemover:
    """Buffers the opening of a round until it is known how much of it repeats the end of `previous_text`."""

    def __init__(self, previous_text: str, is_prefilled: bool) -> None:
        self._previous_text = previous_text
        self._stripped_text = previous_text.rstrip()
        self._trailing_space = previous_text[len(self._stripped_text) :]
        self._is_prefilled = is_prefilled
        self._buffer: list[str] | None = []
        """None once it has been flushed."""
        self._buffer_length = 0
        self._next_check_length = _CONCLUSIVE_MATCH_CHARACTERS
        self.is_repeating = False
        """Whether the round opened with an earlier passage that does not lead up to the end of `previous_text`."""

    def feed_text(self, text: str) -> str:
        """Add the round's next `text`, and return the new text that can be released."""
        if self._buffer is None:
            return "" if self.is_repeating else text
        self._buffer.append(text)
        self._buffer_length += len(text)
        if self._buffer_length < self._next_check_length:
            return ""
        self._next_check_length = int(self._buffer_length * _BUFFER_GROWTH_FACTOR)
        opening = "".join(self._buffer)
        if opening in self._previous_text:  # The model may have restarted far back, and still be catching up.
            return ""
        if len(opening) - self._find_new_text(opening) < _CONCLUSIVE_MATCH_CHARACTERS:
            return ""
        return self.flush_buffer()

    def flush_buffer(self) -> str:
        """Stop buffering, and return the new text in the buffer."""
        if self._buffer is None:
            return ""
        opening = "".join(self._buffer)
        self._buffer = None
        new_text = opening[self._find_new_text(opening) :]
        self.is_repeating = (
            len(new_text) >= _MIN_REPEAT_CHARACTERS and new_text[:_CONCLUSIVE_MATCH_CHARACTERS] in self._previous_text
        )
        return "" if self.is_repeating else new_text

    def _find_new_text(self, opening: str) -> int:
        """Return the index in `opening` at which the overlap ends."""
        anchor = get_anchor(self._previous_text)
        if not self._is_prefilled and opening.startswith(anchor):
            return self._skip_repeated_space(opening, len(anchor))
        leading_space_length = len(opening) - len(opening.lstrip())
        for start in sorted({0, leading_space_length}):
            if overlap_length := self._measure_overlap(opening[start:]):
                return self._skip_repeated_space(opening, start + overlap_length)
        if not self._is_prefilled and len(anchor) >= _MIN_ANCHOR_CHARACTERS:
            anchor_index = opening.find(anchor)
            if 0 <= anchor_index <= _MAX_PREAMBLE_CHARACTERS:
                return self._skip_repeated_space(opening, anchor_index + len(anchor))
        # A prefill is sent without its trailing white space. Otherwise, only a single space is certainly a duplicate.
        if self._is_prefilled or (self._trailing_space == " " and leading_space_length == 1):
            return self._skip_repeated_space(opening, 0)
        return 0

    def _measure_overlap(self, opening: str) -> int:
        """Return the length of the longest suffix of the previous text that starts `opening`, or 0 if it is chance."""
        text = self._stripped_text
        start = max(len(text) - len(opening), 0)
        while opening and (start := text.find(opening[0], start)) >= 0:
            if opening.startswith(text[start : start + _PREFILTER_CHARACTERS]) and opening.startswith(text[start:]):
                return len(text) - start if self._is_significant_overlap(opening, start) else 0
            start += 1
        return 0

    def _is_significant_overlap(self, opening: str, start: int) -> bool:
        overlap = self._stripped_text[start:]
        if not any(map(str.isalnum, overlap)):
            return False
        byte_size = len((overlap + self._trailing_space).encode(errors="replace"))
        if self._is_prefilled:
            return byte_size >= _MIN_PREFILL_OVERLAP_BYTES
        # After "I saw a ", "a bird" repeats the last word, and "apple" does not.
        next_character = opening[len(overlap) : len(overlap) + 1]
        if self._trailing_space and next_character.strip():
            return False
        is_word_start = overlap[0].isalpha() and not self._stripped_text[start - 1 : start].isalnum()
        return is_word_start or byte_size >= _MIN_OVERLAP_BYTES

    def _skip_repeated_space(self, opening: str, index: int) -> int:
        """Advance `index` past the white space that the client already has and that `opening` repeats."""
        for character in self._trailing_space:
            if not opening.startswith(character, index):
                break
            index += 1
        return index
