"""Extracts the text of PDF, DOCX and HTML files. Each parser is imported on first use."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

from windowfit.cache import MEGABYTE
from windowfit.cli.terminal import print_warning
from windowfit.errors import InvalidInput
from windowfit.json_text import decode_text

_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
CONVERTED_SUFFIXES = (".pdf", ".docx", *_HTML_SUFFIXES)

_PDF_SIGNATURE = b"%PDF-"
_COMPOUND_FILE_SIGNATURE = b"\xd0\xcf\x11\xe0"
"""Starts both a binary .doc file and an encrypted .docx file."""
_MAX_DOCX_XML_BYTES = 64 * MEGABYTE
_MAX_LISTED_PAGES = 10


def extract_text(content: bytes, filename: str) -> str:
    """Return the text of the file `filename` with LF line endings. DOCX and HTML become Markdown.

    A file of any other type is decoded as text. Raise `InvalidInput` if `content` is damaged or encrypted.
    """
    lowercase_name = filename.lower()
    if lowercase_name.endswith(".pdf") or content.startswith(_PDF_SIGNATURE):
        text = _extract_pdf_text(content, filename)
    elif lowercase_name.endswith(".docx"):
        text = _convert_html(_convert_docx(content, filename), filename)
    elif lowercase_name.endswith(_HTML_SUFFIXES):
        text = _convert_html(_decode_html(content, filename), filename)
    else:
        text = decode_text(content, filename)
    return re.sub(r"\r\n?", "\n", text)


def _extract_pdf_text(content: bytes, filename: str) -> str:
    """Return the text of all pages. A page without text is marked in the result and named in a warning."""
    import pypdf

    try:
        with _raise_on_damaged_streams():
            page_texts = [page.extract_text().strip() for page in pypdf.PdfReader(BytesIO(content)).pages]
    except pypdf.errors.FileNotDecryptedError:
        raise InvalidInput(f"{filename} is encrypted. Save a copy without the password.") from None
    except Exception as error:  # pypdf raises arbitrary exception types for malformed objects.
        raise InvalidInput(f"{filename} cannot be read as a PDF ({error!s:.100}). Export it again.") from None
    if not any(page_texts):
        raise InvalidInput(f"{filename} has no text layer. If it is a scan, run OCR on it first.")
    if empty_pages := [str(number) for number, text in enumerate(page_texts, 1) if not text]:
        print_warning(
            f"{filename} has no text on {len(empty_pages):,} of {len(page_texts):,} pages, starting with "
            f"{', '.join(empty_pages[:_MAX_LISTED_PAGES])}. If they are scans, run OCR on the file first."
        )
    return "\n".join(text or f"\n[page {number} omitted: no text layer]\n" for number, text in enumerate(page_texts, 1))


class _DamagedStreamHandler(logging.Handler):
    """Collects pypdf's warnings about streams that it could not decompress, and discards its other records."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "pypdf.filters":
            self.messages.append(record.getMessage())


@contextmanager
def _raise_on_damaged_streams() -> Iterator[None]:
    """Raise `ValueError` if a stream is damaged. pypdf only logs that, and returns partial text."""
    logger = logging.getLogger("pypdf")
    handler = _DamagedStreamHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    if handler.messages:
        raise ValueError(handler.messages[0])


def _convert_docx(content: bytes, filename: str) -> str:
    """Return the body and the footnotes as HTML, with tracked changes accepted and without images."""
    from zipfile import ZipFile

    import mammoth

    if content.startswith(_COMPOUND_FILE_SIGNATURE):
        raise InvalidInput(f"{filename} is encrypted, or is an old .doc file. Save it as .docx without a password.")
    try:
        with ZipFile(BytesIO(content)) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith((".xml", ".rels"))]
        if sum(member.file_size for member in members) <= _MAX_DOCX_XML_BYTES:
            return str(mammoth.convert_to_html(BytesIO(content), convert_image=lambda _: []).value)
    except Exception as error:  # The ZIP reader, the XML parser and mammoth each have their own exception types.
        raise InvalidInput(f"{filename} cannot be read as a DOCX file ({error!s:.100}). Save it again.") from None
    raise InvalidInput(f"{filename} expands to more than {_MAX_DOCX_XML_BYTES // MEGABYTE} MB of XML. Split it.")


def _decode_html(content: bytes, filename: str) -> str:
    """Decode `content` as Unicode, or else by its `<meta>` charset, which editors often leave outdated."""
    from w3lib.encoding import html_body_declared_encoding

    try:
        return decode_text(content, filename)
    except InvalidInput as unicode_error:
        try:
            return content.decode(html_body_declared_encoding(content) or "utf-8")
        except UnicodeError, LookupError:
            raise unicode_error from None


def _convert_html(html: str, filename: str) -> str:
    from windowfit.fitting.text.shortening.kinds.html import convert_to_markdown

    text = convert_to_markdown(html)
    if not text:
        raise InvalidInput(f"{filename} has no visible text. Images and scripts are not read.")
    return text
