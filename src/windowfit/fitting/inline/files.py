"""Extracts the text of an attached file."""

from base64 import urlsafe_b64decode

from windowfit.counting.media_metadata import read_pdf_text
from windowfit.formats.attachments import Attachment

_TEXT_MIME_SUFFIXES = ("json", "xml", "yaml")
_MAX_UNDECODED_SHARE = 0.02
"""The characters of a font without a known encoding are extracted as U+FFFD."""


def extract_attachment_text(attachment: Attachment) -> str:
    """Return the text of `attachment`, or "" if it has none that can be read here. It then stays as it is."""
    media = attachment.content
    if isinstance(media, str):
        return media
    if media.kind == "pdf" and media.data:
        text = read_pdf_text(media.data)
        return text if text.count("\ufffd") <= _MAX_UNDECODED_SHARE * len(text) else ""
    mime_type = media.mime_type or ""
    if not media.data or not (mime_type.startswith("text/") or mime_type.endswith(_TEXT_MIME_SUFFIXES)):
        return ""
    try:
        content = media.data if isinstance(media.data, bytes) else urlsafe_b64decode(media.data)
        return content.decode("utf-8-sig")
    except ValueError:
        return ""
