"""The blocks of a user message that quote a source: files, documents and search results."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from windowfit.formats.json_fields import Json
from windowfit.messages import Media

_CLOSING_TAG_START = re.compile(r"<(?=\s{0,16}/\s{0,16}attachment\b)", re.IGNORECASE)
_CITABLE_TEXT_BOUNDARY = re.compile(r"\n\n|(?<=[^\s…])\s(?=…\s)")
"""A paragraph break, or the white space in front of a gap marker."""


class Attachment(NamedTuple):
    """One such block. `content` is a `Media` if the text has yet to be extracted from a file."""

    title: str
    content: str | Media
    is_search_result: bool = False


def quote_attachment(title: str, text: str) -> str:
    """Return the text that stands for a file named `title`, in a format that has no block for a text document."""
    from html import escape

    name_attribute = f' name="{escape(" ".join(title.split()))}"' if title else ""
    return f"<attachment{name_attribute}>\n{_CLOSING_TAG_START.sub('&lt;', text)}\n</attachment>\n"


def split_citable_text(excerpt: str) -> list[str]:
    """Return the texts of the blocks for `excerpt`. A block is cited whole, so none spans a gap or two paragraphs.

    None is blank, since the provider rejects such a block.
    """
    return list(filter(str.strip, _CITABLE_TEXT_BOUNDARY.split(excerpt)))


def replace_block_texts(
    blocks: Sequence[Json], texts: Mapping[int, str | None], write_text: Callable[[Json, str], Json]
) -> list[Json]:
    """Return `blocks` with `write_text` applied to those that have an index in `texts`. None removes a block.

    The cache breakpoint of a removed block moves to the block before it.
    """
    result: list[Json] = []
    for index, block in enumerate(blocks):
        if index not in texts:
            result.append(block)
        elif (text := texts[index]) is not None:
            result.append(write_text(block, text))
        elif result and block.get("cache_control"):
            result[-1] = {**result[-1], "cache_control": block["cache_control"]}
    return result
