"""Formats a row of a transcript as a labelled line, for the digest and for recall."""

import re

from windowfit.fitting.conversation.transcript import Transcript
from windowfit.fitting.text.markup import format_labeled_text

_OPENING_TAG = re.compile(r"\s*<[\w-]+>")
_CLOSING_TAG = re.compile(r"</[\w-]+>\s*\Z")
_MAX_TAG_CHARACTERS = 80


def is_client_text(text: str) -> bool:
    """Whether the text of a user message is enclosed in tags, as a client's reminders and command output are."""
    return bool(_OPENING_TAG.match(text) and _CLOSING_TAG.search(text[-_MAX_TAG_CHARACTERS:]))


def format_row(transcript: Transcript, row: int, excerpt: str | None = None) -> str:
    """Return the text of `row`, or an `excerpt` of it, after a label that names its origin."""
    author, name, text = transcript.authors[row], transcript.names[row], transcript.texts[row]
    if author == "call":
        origin = f"call to {name or 'a tool'}"
    elif author == "tool":
        origin = f"result of {name or 'a tool'}"
    elif author == "user" and is_client_text(text):
        origin = "client"
    else:
        origin = name or author
    return format_labeled_text(origin, (text if excerpt is None else excerpt).strip())
