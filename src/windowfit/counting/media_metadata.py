"""Reads the metadata of an attachment from its data, which is bytes or base64. Nothing is downloaded.

Data that is corrupt, or that needs more work than a real file would, gives None or "", and the caller estimates.
The limits count operations and not time, so that the result is the same in every process.
"""

import binascii
import functools
import io
import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import TYPE_CHECKING, Any

from windowfit.cache import MEGABYTE, BoundedCache

if TYPE_CHECKING:
    from pypdf import PdfReader

# The prefixes of an image that are tried before all of it is decoded. The second one covers a camera's metadata.
_IMAGE_PREFIX_LENGTHS = (4096, 256 * 1024)
_MAX_IMAGE_READS = 20_000
_MAX_RECORDING_READS = 500_000
_MAX_PDF_READS = 2_000_000
_MAX_PDF_PAGES = 10_000
_MAX_PDF_CONTENT_BYTES = 8 * MEGABYTE
_MAX_PDF_OPERATORS = 1_000_000

_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_NON_BASE64_BYTES = bytes(set(range(256)) - set(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/-_"))

# The key holds the hash of the data and not the data, so that an entry does not keep the attachment alive.
_metadata_cache: BoundedCache[tuple[str, bool, int, int], Any] = BoundedCache()
_MISSING = object()
_is_parsing_pdf = ContextVar("is_parsing_pdf", default=False)


def read_image_dimensions(data: str | bytes) -> tuple[int, int] | None:
    """Return the width and height in pixels of a PNG, JPEG, GIF, WebP, HEIC, AVIF, BMP or TIFF image."""
    for length in _IMAGE_PREFIX_LENGTHS:
        if dimensions := _parse_cached(_parse_image_dimensions, data[:length]):
            return dimensions
    return _parse_cached(_parse_image_dimensions, data)


def read_pdf_page_count(data: str | bytes) -> int | None:
    """Return the number of pages in a PDF."""
    return _parse_cached(_parse_pdf_page_count, data)


def read_pdf_text(data: str | bytes) -> str:
    """Return the text of all pages of a PDF."""
    return "\n".join(read_pdf_pages(data)).strip()


def read_pdf_pages(data: str | bytes) -> tuple[str, ...]:
    """Return the text of each page of a PDF."""
    return _parse_cached(_parse_pdf_pages, data) or ()


def read_duration_seconds(data: str | bytes) -> float | None:
    """Return the duration of WAV, MP3, FLAC, Ogg, M4A or AIFF audio, or of MP4 or QuickTime video."""
    return _parse_cached(_parse_duration_seconds, data)


def _parse_cached[T](parse: Callable[[bytes], T], data: str | bytes) -> T | None:
    """Return `parse` of the decoded `data`, or None if it raises. Both outcomes are cached."""
    key = (parse.__name__, isinstance(data, str), len(data), hash(data))
    result: T | None = _metadata_cache.get_cached(key, _MISSING)
    if result is _MISSING:
        try:
            result = parse(_decode_base64(data) if isinstance(data, str) else data)
        except ImportError:
            raise
        except Exception:  # The parsers raise arbitrary exception types on corrupt files.
            result = None
        _metadata_cache.put(key, result)
    return result


def _decode_base64(text: str) -> bytes:
    """Decode base64 in either alphabet, with or without padding and line breaks, and truncated at any point."""
    digits = text.encode("ascii", "ignore").translate(_URL_SAFE_TO_STANDARD, _NON_BASE64_BYTES)
    if len(digits) % 4 == 1:  # A single trailing digit does not complete a byte.
        return binascii.a2b_base64(digits[:-1])
    return binascii.a2b_base64(digits + b"==")


class _ReadLimitedFile(io.BytesIO):
    """A file that raises `OSError` after `max_reads` reads, which stops a parser that scans invalid data."""

    def __init__(self, content: bytes, max_reads: int) -> None:
        super().__init__(content)
        self._remaining_reads = max_reads

    def read(self, size: int | None = -1, /) -> bytes:
        self._remaining_reads -= 1
        if self._remaining_reads < 0:
            raise OSError("The parser exceeded max_reads.")
        return super().read(size)


def _parse_image_dimensions(content: bytes) -> tuple[int, int] | None:
    import imagesize  # type: ignore[import-untyped]

    width, height = imagesize.get(_ReadLimitedFile(content, _MAX_IMAGE_READS), exif_rotation=False)
    return (int(width), int(height)) if width >= 1 and height >= 1 else None


def _parse_duration_seconds(content: bytes) -> float | None:
    from tinytag import TinyTag

    tag = TinyTag.get(file_obj=_ReadLimitedFile(content, _MAX_RECORDING_READS), tags=False)
    seconds = tag.duration
    if content.startswith(b"RIFF") and tag.bitrate:
        # The header of a WAV file that was written as a stream has a length of zero or the maximum value.
        bytes_per_second = tag.bitrate * 1000 / 8
        seconds_from_size = len(content) / bytes_per_second
        seconds = min(seconds or seconds_from_size, seconds_from_size)
    return seconds if seconds and 0 < seconds < math.inf else None


def _parse_pdf_page_count(content: bytes) -> int | None:
    with _open_pdf(content) as pdf:
        return len(pdf.pages) or None


def _parse_pdf_pages(content: bytes) -> tuple[str, ...]:
    operator_counter = count()

    def check_operator_limit(*_: object) -> None:
        # The limit in bytes does not catch a small form that is drawn many times.
        if next(operator_counter) > _MAX_PDF_OPERATORS:
            raise ValueError(f"The PDF has more than {_MAX_PDF_OPERATORS:,} operators.")

    with _open_pdf(content) as pdf:
        content_bytes = 0
        for page in pdf.pages:
            content_stream = page.get_contents()
            if content_stream is not None:
                content_bytes += len(content_stream.get_data())
            if content_bytes > _MAX_PDF_CONTENT_BYTES:
                return ()
        texts = tuple(page.extract_text(visitor_operand_before=check_operator_limit) for page in pdf.pages)
        check_operator_limit()  # pypdf suppresses an exception that is raised inside a form.
        return texts


@contextmanager
def _open_pdf(content: bytes) -> Iterator[PdfReader]:
    """Yield a reader of `content` that has resource limits and does not log."""
    import pypdf

    _install_pypdf_log_filters()
    reset_token = _is_parsing_pdf.set(True)
    try:
        with pypdf.apply_configuration(
            page_tree_maximum_entries=2 * _MAX_PDF_PAGES,
            zlib_maximum_output_length=_MAX_PDF_CONTENT_BYTES,
            lzw_maximum_output_length=_MAX_PDF_CONTENT_BYTES,
            jbig2dec_binary=None,
        ):
            yield pypdf.PdfReader(_ReadLimitedFile(content, _MAX_PDF_READS))
    finally:
        _is_parsing_pdf.reset(reset_token)


@functools.cache
def _install_pypdf_log_filters() -> None:
    """Drop pypdf's log records about attachments, and keep those about files that the application opens."""
    for module_name in list(sys.modules):  # A logger does not inherit filters, so each module needs one.
        package, _, _ = module_name.partition(".")
        if package == "pypdf":
            logging.getLogger(module_name).addFilter(lambda record: not _is_parsing_pdf.get())
