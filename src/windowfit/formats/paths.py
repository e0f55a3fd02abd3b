"""URL paths outside the wire formats: alternative spellings, and paths that generate text in another format."""

import posixpath
import re
from urllib.parse import quote, unquote

from windowfit.formats.json_fields import parse_json_object
from windowfit.formats.registry import match_route

_PATH_PARAMETER = re.compile(r";[^/]*")
_PLAIN_PATH = re.compile(r"(?:/|[\w:@-]|\.(?!\.)|%2[Ff])++")
_NON_GENERATING_PATH = re.compile(
    r"""
    (?: embed(?:dings?|Contents?)? | count[_-]?tokens(?::rawPredict)? | input_tokens | tokenize | apply-template
      | moderations | rerank(?:ing)? | classify | score | cachedContents | threads | api/show
      | /(?:images|audio)/\w+ | /(?:files|uploads)/[^/]+ | /videos | (?:embedding|imagen)[\w.@-]{0,64}:predict
    )$
    """,
    re.VERBOSE | re.IGNORECASE,
)
_PROMPT_KEYS = frozenset({"messages", "message", "contents", "prompt", "input", "inputs", "instances", "requests"})
_JSON_OBJECT_START = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*+\{")
"""Allows for a byte order mark, and for the zero bytes of UTF-16 and UTF-32."""


def normalize_target(method: str, target: str) -> str:
    """Return `target` without its fragment, and with a normalized path if that is a generation path.

    Servers treat `/v1//chat/%63ompletions;a` as the chat path. The result is what must be forwarded, so that the
    upstream and windowfit agree on the format and the model.
    """
    target, _, _ = target.partition("#")
    path, separator, query = target.partition("?")
    # The first candidate keeps its escapes, because a Bedrock model id may contain `%2F`.
    candidates = [_normalize_path(path), quote(_normalize_path(unquote(path)), safe="/:@")]
    routes = [(candidate, route) for candidate in candidates if (route := match_route(method, candidate))]
    if not routes:
        return target
    normalized_path, _ = max(routes, key=lambda entry: (entry[1].api is not None, entry[1].model is not None))
    if path == normalized_path + "/":  # Some servers require the trailing slash.
        return target
    return normalized_path + separator + query


def _normalize_path(path: str) -> str:
    return posixpath.normpath(_PATH_PARAMETER.sub("", path.replace("\\", "/")).strip())


def is_plain_path(path: str) -> bool:
    """Return whether `path` has no parameter, parent segment or escape with which a server could reach another path."""
    return bool(_PLAIN_PATH.fullmatch(path))


def is_non_generating_path(path: str) -> bool:
    """Return whether `path` is known to take a prompt without generating text, as embedding and counting do."""
    return is_plain_path(path) and bool(_NON_GENERATING_PATH.search(path))


def may_contain_prompt(body: bytes) -> bool:
    """Return whether `body` is a JSON object with a prompt field, or invalid JSON that a lenient parser may accept."""
    if not _JSON_OBJECT_START.match(body):
        return False
    fields = parse_json_object(body)
    return fields is None or any(key.casefold() in _PROMPT_KEYS for key in fields)
