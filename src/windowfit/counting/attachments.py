"""Estimates the token count of an image, a PDF, a recording or a file, including one that cannot be parsed."""

from dataclasses import dataclass

from windowfit.counting import media_metadata
from windowfit.counting.media_rates import Dimensions, MediaRates
from windowfit.messages import Media, get_decoded_size

# Assumptions for an attachment that cannot be parsed. Only an image has a true maximum.
_ASSUMED_PAGE_COUNT = 10
_ASSUMED_DURATION_SECONDS = 60
_ASSUMED_IMAGE_DIMENSIONS = (1024, 768)
_PAGE_DIMENSIONS = (1024, 1325)
_FULL_PAGE_TEXT_TOKENS = 1500
_TYPICAL_PAGE_TEXT_TOKENS = 500
_TYPICAL_BYTES_PER_TOKEN = 4
# The lowest bit rates in common use. They give the longest duration of a recording of a given size.
_MIN_BYTES_PER_SECOND = {"audio": 1_000, "video": 20_000}
_TYPICAL_TO_MIN_BIT_RATE_RATIO = 8


@dataclass(frozen=True, slots=True)
class AttachmentSize:
    """The estimate and the upper bound of an attachment, both without `text`."""

    tokens: float
    upper_bound: float
    text: str = ""
    """The text that was extracted from the attachment. The caller counts it."""
    note: str | None = None
    """The assumption that was made, for the report."""


def measure_attachment(media: Media, rates: MediaRates, default_detail: str | None) -> AttachmentSize:
    """Return the size of `media` at `rates`. `default_detail` applies if `media.detail` is not set."""
    detail = (media.detail or default_detail or "").lower()
    if media.kind == "image":
        dimensions = media_metadata.read_image_dimensions(media.data) if media.data else None
        note = None if dimensions else "An image whose size is not in the request is allowed the model's maximum."
        return AttachmentSize(*_count_image(dimensions, rates, detail), note=note)
    if media.kind in ("audio", "video"):
        return _measure_recording(media, rates)
    return _measure_document(media, rates, detail)


def _count_image(dimensions: Dimensions | None, rates: MediaRates, detail: str) -> tuple[float, float]:
    """Return the estimate and the upper bound of an image. `dimensions` is None if they are unknown."""
    estimate = rates.image.count_tokens(dimensions or _ASSUMED_IMAGE_DIMENSIONS, detail)
    upper_bound = max(rule.count_tokens(dimensions, detail) for rule in (rates.image, *rates.alternative_image_rules))
    return estimate, upper_bound


def _count_page(rates: MediaRates, detail: str) -> tuple[float, float]:
    """Return the estimate and the upper bound of a PDF page, without its text."""
    if not rates.page_tokens:
        return _count_image(_PAGE_DIMENSIONS, rates, detail)
    tokens = 2 * rates.page_tokens if "high" in detail else rates.page_tokens
    return tokens, tokens


def _measure_recording(media: Media, rates: MediaRates) -> AttachmentSize:
    tokens_per_second: float = rates.audio_tokens_per_second
    if media.kind == "video":  # The rate of a video covers its audio track and one frame a second.
        tokens_per_second += (rates.video_tokens_per_second - tokens_per_second) * media.frames_per_second
    seconds = media.duration_seconds
    if seconds is None and media.data:
        seconds = media_metadata.read_duration_seconds(media.data)
    if seconds is not None:
        return AttachmentSize(tokens_per_second * seconds, upper_bound=tokens_per_second * (seconds + 1))
    if not media.data:
        tokens = tokens_per_second * _ASSUMED_DURATION_SECONDS
        note = (
            f"A recording that is not in the request is taken to last {_ASSUMED_DURATION_SECONDS} seconds. "
            "It may be longer."
        )
        return AttachmentSize(tokens, upper_bound=tokens, note=note)
    max_seconds = get_decoded_size(media.data) / _MIN_BYTES_PER_SECOND[media.kind] + 1
    upper_bound = tokens_per_second * max_seconds
    note = "A recording's length was judged from its size in bytes."
    return AttachmentSize(upper_bound / _TYPICAL_TO_MIN_BIT_RATE_RATIO, upper_bound, note=note)


def _measure_document(media: Media, rates: MediaRates, detail: str) -> AttachmentSize:
    if media.data and media.kind == "file":
        # Text, or a compressed format such as DOCX, which seldom expands to more than one token per byte.
        byte_size = get_decoded_size(media.data)
        note = "A file that is no PDF was judged from its size in bytes."
        return AttachmentSize(byte_size / _TYPICAL_BYTES_PER_TOKEN, upper_bound=byte_size, note=note)
    page_tokens, page_upper_bound = _count_page(rates, detail)
    if media.data and (page_count := media_metadata.read_pdf_page_count(media.data)):
        # Not all text can be extracted without a PDF renderer, so the upper bound assumes that every page is full.
        text = media_metadata.read_pdf_text(media.data)
        missing_text_tokens = max(page_count * _FULL_PAGE_TEXT_TOKENS - len(text) / _TYPICAL_BYTES_PER_TOKEN, 0)
        return AttachmentSize(
            tokens=page_count * page_tokens, upper_bound=page_count * page_upper_bound + missing_text_tokens, text=text
        )
    return AttachmentSize(
        tokens=page_tokens + _TYPICAL_PAGE_TEXT_TOKENS,
        upper_bound=_ASSUMED_PAGE_COUNT * (page_upper_bound + _FULL_PAGE_TEXT_TOKENS),
        note=(
            f"A document that cannot be read here is taken to have at most {_ASSUMED_PAGE_COUNT} pages. "
            "It may have more."
        ),
    )
