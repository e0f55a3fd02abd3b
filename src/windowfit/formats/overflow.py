"""Recognises context overflow errors, and extracts the token counts that they state."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

_MAX_ERROR_TEXT_LENGTH = 8000
_NON_OVERFLOW_STATUSES = {401, 402, 403, 404, 408, 429}
_LIMITED_NOUN = r"(?:context|window|prompt|input|sequence|model|token)"
_OVERFLOW_PATTERN = re.compile(
    "|".join(
        [
            r"context (?:length|window|size|limit) (?:has been |was |is )?(?:exceed|overflow|full|of only)",
            r"max(?:imum)? (?:allowed )?(?:context|prompt|input|sequence|model) "
            r"(?:token )?(?:len|window|size|tokens|limit)",
            rf"(?:exceed\w*|longer than|larger than|greater than|too (?:large|long) for) "
            rf"[^.]{{0,50}}{_LIMITED_NOUN}s? ?(?:len|window|size|limit)",
            r"exceed\w* [^.]{0,30}context",
            r"(?:prompt|input|context|conversation|messages?)(?: tokens?| length| text)?"
            r"(?: is| are| was)? too (?:long|large)",
            r"(?:prompt|input|message|total)s? (?:\w+ )?(?:tokens?|length)\b[^.]{0,50}(?:exceed|too long|longer than)",
            r"(?:prompt|input)s? (?:\(\d+ tokens\) )?exceed",
            r"too many (?:total )?(?:input |prompt |text )?(?:tokens|bytes)",
            r"tokens in (?:the )?(?:request|prompt|input) (?:more|greater) than",
            r"reduce the length of (?:the )?(?:messages|prompt|input)",
            r"range of input length|n keep.{0,20}n ctx|context (?:the )?overflow|tokens limit reached",
            r"inputs (?:tokens \+ max new tokens must|must have less than)",
            r"上下文.{0,12}(?:超|过长)|(?:输入|prompt).{0,12}(?:超长|过长|超过|超出)|超(?:过|出).{0,12}(?:上下文|最大长度)",
        ]
    )
)
_QUOTA_PATTERN = re.compile(
    r"rate ?limit|quota|\bper[ -](?:min|day|hour|month|second)|\b[tr]p[md]\b|credit|billing|throttl|please wait"
    r"|(?:daily|monthly|weekly|usage) (?:\w+ )?limit|too many requests"
)
# An error about only the output limit or the length of one field, which a smaller input would not fix.
_OTHER_LIMIT_PATTERN = re.compile(
    r"max(?:imum)? ?(?:new |completion |output )?tokens|(?:output|completion) token|string too long"
)
_INPUT_PATTERN = re.compile(r"context|prompt|input|messages?\b(?! is)|total")
_LIMIT_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"n ctx\D{0,4}(\d+)",
        r"(?:context|prompt|input|sequence|model) (?:len(?:gth)?|window|size)(?: limit)?(?: is| of)?(?: only)?"
        r"[ :(=]+(\d+)(?!\d|\)? (?:tokens\)? )?(?:exceed|is|\+))",
        r"(\d+) (?:tokens? )?maximum",
        r"\d \+ \d+ > (\d+)",
        r"(?:limit|allowed|max size)(?: is| of)?[ :(]+(\d+)",
        r"(?:<=|less than|\[1,) (\d+)",
    )
]
_INPUT_TOKENS_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"n prompt tokens\D{0,4}(\d+)",
        r"(\d+) (?:in (?:the messages|your prompt)|inputs? tokens)",
        r"(?:resulted in|contains|too long:|context limit:|token count(?: of)?"
        r"|current length is|given:|requested:|the first|n keep)[ (]+(\d+)",
        r"(?:prompt|input|request(?:ed tokens)?)(?: length)? \((\d+)",
    )
]
_WINDOW_PATTERN = re.compile(r"context (?!length exceeded)|window|n ctx|max new tokens|model token|total")
_SEPARATORS_AND_QUOTES = re.compile(r"(?<=\d),(?=\d{3}\b)|[`'\"\\]")
# Validation errors echo the user's text in these fields.
_ECHOED_KEYS = ("input", "body", "request", "messages")
_IMAGE_COUNT_PATTERN = re.compile(
    r"too (?:many|much) (?:\w+ )?(?:images|media)|(?:number of|at most \d+|up to \d+|more than \d+) (?:\w+ )?image"
    r"|image count|\d images\b[^.]{0,40}(?:exceed|max|limit)"
)
_REQUEST_SIZE_PATTERN = re.compile(
    r"(?:request|payload|body)(?: payload| entity| body)?(?: size| is)? "
    r"(?:too large|exceeds the (?:limit|maximum(?: allowed)? size))"
)
_PAYLOAD_TOO_LARGE_STATUS = 413
_SIZE_ERROR_STATUSES = (400, _PAYLOAD_TOO_LARGE_STATUS, 422)
_MIN_LIMIT_TOKENS = 128
_MAX_COUNT_DIGITS = 10
_MAX_MESSAGE_LENGTH = 300


@dataclass(frozen=True, slots=True)
class Overflow:
    """A provider's error for a request that is too long. A count is None if the error does not state it."""

    limit: int | None
    input_tokens: int | None
    """The size of the input by the provider's count."""
    is_input_limit: bool
    """Whether `limit` applies to the input only. Otherwise it is the window, which includes the output."""

    @property
    def setting_name(self) -> str:
        """The name of the `Budget` setting that corresponds to `limit`."""
        return "input_cap" if self.is_input_limit else "window"


def parse_overflow(status: int, body: bytes) -> Overflow | None:
    """Return the overflow that an error response reports, or None for any other error.

    This is independent of the format: the wording is free text, and gateways forward that of other providers.
    """
    if status in _NON_OVERFLOW_STATUSES:
        return None
    text = _normalize_error_text(body)
    if not _OVERFLOW_PATTERN.search(text) or _QUOTA_PATTERN.search(text):
        return None
    if _OTHER_LIMIT_PATTERN.search(text) and not _INPUT_PATTERN.search(text):
        return None
    limit = _find_count(_LIMIT_PATTERNS, text)
    return Overflow(
        limit=limit if limit and limit >= _MIN_LIMIT_TOKENS else None,
        input_tokens=_find_count(_INPUT_TOKENS_PATTERNS, text),
        is_input_limit=not _WINDOW_PATTERN.search(text),
    )


def is_image_count_error(status: int, body: bytes) -> bool:
    """Return whether an error response says that the request has too many images."""
    text = _normalize_error_text(body)
    return (
        status in _SIZE_ERROR_STATUSES and bool(_IMAGE_COUNT_PATTERN.search(text)) and not _QUOTA_PATTERN.search(text)
    )


def is_request_size_error(status: int, body: bytes) -> bool:
    """Return whether an error response says that the body has too many bytes. Some rate limits use status 413 too."""
    text = _normalize_error_text(body)
    if status not in _SIZE_ERROR_STATUSES or _QUOTA_PATTERN.search(text):
        return False
    return status == _PAYLOAD_TOO_LARGE_STATUS or bool(_REQUEST_SIZE_PATTERN.search(text))


def extract_error_message(body: bytes) -> str:
    """Return the text of an error `body` as one line of limited length."""
    return " ".join(_extract_error_text(body).split())[:_MAX_MESSAGE_LENGTH]


def _find_count(patterns: list[re.Pattern[str]], text: str) -> int | None:
    """Return the number that the first matching pattern captures, or None."""
    for pattern in patterns:
        if match := pattern.search(text):
            return int(match.group(1)[:_MAX_COUNT_DIGITS])
    return None


def _normalize_error_text(body: bytes) -> str:
    return _SEPARATORS_AND_QUOTES.sub("", _extract_error_text(body).lower()).replace("_", " ")


def _extract_error_text(body: bytes) -> str:
    try:
        return ". ".join(_iterate_texts(json.loads(body)))[:_MAX_ERROR_TEXT_LENGTH]
    except ValueError, RecursionError:
        return body[:_MAX_ERROR_TEXT_LENGTH].decode(errors="replace")


def _iterate_texts(value: object, parent_key: str = "") -> Iterator[str]:
    """Yield the strings in a JSON `value`, and llama.cpp's numeric fields, such as `n_ctx`, with their names."""
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in _ECHOED_KEYS:
                yield from _iterate_texts(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_texts(item, parent_key)
    elif isinstance(value, str):
        yield value
    elif parent_key.startswith("n_"):
        yield f"{parent_key} {value}"
