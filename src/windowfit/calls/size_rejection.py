"""Derives lower limits from a provider's rejection of a request's image count or byte size."""

import re

from windowfit.calls.values import PreparedRequest, RoundResult
from windowfit.catalog.request_limits import RequestLimits
from windowfit.fitting.media_limits import count_images, list_media
from windowfit.formats.overflow import extract_error_message, is_image_count_error, is_request_size_error

_STATED_IMAGE_LIMIT = re.compile(r"(?:>|at most|max|limit|allowed|up to|more than)\D{0,40}(\d{1,9})", re.IGNORECASE)
_STATED_BYTE_LIMIT = re.compile(r"\b(\d{4,12}) bytes", re.IGNORECASE)


def infer_request_limits(prepared: PreparedRequest, result: RoundResult) -> RequestLimits | None:
    """Return limits that the rejected request exceeds, or None if its attachments did not cause the error."""
    body = result.error_body or b""
    has_too_many_images = is_image_count_error(result.status, body)
    if not has_too_many_images and (result.overflow or not is_request_size_error(result.status, body)):
        return None
    request = prepared.fit_input.request
    sent = request.format.parse_request(prepared.fitted.request, request.model)
    attachments = list_media(sent.prompt.messages)
    if not attachments:
        return None
    message = extract_error_message(body)
    if has_too_many_images:
        return RequestLimits(max_images=_find_limit(_STATED_IMAGE_LIMIT, message, count_images(attachments)))
    return RequestLimits(max_request_bytes=_find_limit(_STATED_BYTE_LIMIT, message, sent.measure_bytes()))


def _find_limit(pattern: re.Pattern[str], message: str, sent_amount: int) -> int:
    """Return the lowest number that `pattern` captures in `message` if it is below `sent_amount`, or else half that."""
    stated_limits = [limit for limit in map(int, pattern.findall(message)) if 0 < limit < sent_amount]
    return min(stated_limits, default=max(sent_amount // 2, 1))
