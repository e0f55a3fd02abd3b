"""Thinking binding. Newer Claude models bind a thinking block to everything that precedes it.

With `drop_block`, the provider drops only the blocks that an edit invalidated, and does not reject the request.
"""

import re

from windowfit.formats.json_fields import Json

_BETA_NAME = "thinking-binding-controls-2026-08-01"
# Compiled on first use, because every program imports this module.
_MISMATCH_PATTERN = rb"(?s)thinking.{0,300}(signature|prefix|bound|binding|conversation)|signature.{0,80}thinking"
_MAX_SEARCH_BYTES = 4000
_BAD_REQUEST_STATUS = 400


def allows_drop_block(fields: Json) -> bool:
    """Return whether the request `fields` enable thinking, and do not ask for an error on a mismatch."""
    thinking = fields.get("thinking")
    if not thinking or thinking.get("type") not in ("enabled", "adaptive"):
        return False
    return (thinking.get("block_binding") or {}).get("prefix_mismatch_behavior") != "error"


def enable_drop_block(fields: Json, headers: dict[str, str]) -> tuple[Json, dict[str, str]]:
    """Return copies of `fields` and `headers` that request `drop_block` and its beta feature."""
    thinking = fields["thinking"]
    binding = (thinking.get("block_binding") or {}) | {"prefix_mismatch_behavior": "drop_block"}
    fields = fields | {"thinking": thinking | {"block_binding": binding}}
    if str(fields.get("anthropic_version")).startswith("bedrock"):  # Bedrock takes beta names in the body.
        return fields | {"anthropic_beta": _add_beta_name(list(fields.get("anthropic_beta", ())))}, headers
    beta_names = [name.strip() for name in headers.get("anthropic-beta", "").split(",") if name.strip()]
    return fields, headers | {"anthropic-beta": ",".join(_add_beta_name(beta_names))}


def _add_beta_name(beta_names: list[str]) -> list[str]:
    return list(dict.fromkeys([*beta_names, _BETA_NAME]))


def is_prefix_mismatch(status: int, response_body: bytes) -> bool:
    """Return whether an error response rejects a thinking block whose prefix has changed."""
    return status == _BAD_REQUEST_STATUS and bool(re.search(_MISMATCH_PATTERN, response_body[:_MAX_SEARCH_BYTES]))


def is_drop_block_unsupported(status: int, response_body: bytes) -> bool:
    """Return whether an error response comes from a gateway that does not implement `drop_block`."""
    if status != _BAD_REQUEST_STATUS or b"drop_block" in response_body:
        return False
    return b"block_binding" in response_body or _BETA_NAME.encode() in response_body
