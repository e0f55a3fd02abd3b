"""Quotes untrusted text in a prompt, so that it cannot imitate windowfit's own markup.

A quotation has a wrapper such as `<documents>`. Inside it, each text follows a `[label]` that names its origin.
"""

import re
from collections.abc import Iterable
from typing import Literal, get_args

type Wrapper = Literal["documents", "earlier_conversation", "earlier_steps", "recalled_turns", "facts", "lore"]

GAP_MARKER = "…"
"""Marks omitted text."""

_INVISIBLE = r"\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff"
_LINE_BREAKS = r"\n\r\v\f\x1c-\x1e\x85\u2028\u2029"
_WRAPPER_NAMES = "|".join(get_args(Wrapper.__value__))
_WRAPPER_TAG_START = re.compile(rf"<(?=[\s/\\{_INVISIBLE}]*+(?:{_WRAPPER_NAMES})\b)", re.IGNORECASE)
# A label is the first visible text of its line. JSON arrays, Markdown links, check boxes and the markers of an excerpt
# do not look like one, and are not escaped.
_LABEL_START = re.compile(
    rf"([{_LINE_BREAKS}](?:[^\S{_LINE_BREAKS}]|[{_INVISIBLE}])*+)\["
    r"(?=[^\[\]\n\"{]{1,200}\](?!\())(?![ xX]\]|(?:… |\d+ (?:of|lines) )[\w -]*omitted)"
)


def escape_markup(text: str) -> str:
    """Return `text` with everything that imitates a wrapper tag or a label escaped."""
    return _escape_after("\n", text)


def _escape_after(prefix: str, text: str) -> str:
    """Escape `text`, which follows `prefix` in the prompt."""
    if "<" in text:
        text = _WRAPPER_TAG_START.sub("&lt;", text)
    if "[" in text:
        text = _LABEL_START.sub(r"\1\\[", prefix + text).removeprefix(prefix)
    return escape_surrogates(text)


def escape_surrogates(text: str) -> str:
    """Return `text` with each lone surrogate as its JSON escape. Parsed JSON can contain one, and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def format_label(origin: str) -> str:
    """Return `[origin]`, escaped and on one line."""
    escaped = _WRAPPER_TAG_START.sub("&lt;", " ".join(origin.split())).replace("[", "(").replace("]", ")")
    return f"[{escape_surrogates(escaped)}]"


def format_labeled_text(origin: str, text: str) -> str:
    """Return `[origin] text`, with both parts escaped."""
    return f"{format_label(origin)} {_escape_after(' ', text)}"


def get_wrapper_tags(wrapper: Wrapper) -> tuple[str, str]:
    """Return the opening and closing tags of `wrapper`."""
    return f"<{wrapper}>", f"</{wrapper}>"


def wrap_lines(wrapper: Wrapper, lines: Iterable[str]) -> str:
    """Return `lines` between the tags of `wrapper`. They must be built with `format_label` and `escape_markup`."""
    opening_tag, closing_tag = get_wrapper_tags(wrapper)
    return "\n".join([opening_tag, *lines, closing_tag])
