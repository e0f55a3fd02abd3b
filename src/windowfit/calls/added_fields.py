"""Optional fields that windowfit adds to a request, and what it sends to a server that rejects one."""

import re

from windowfit.calls.context import CallContext
from windowfit.calls.values import Constraints, PreparedRequest, RoundResult

_BREAKPOINT_FIELDS = frozenset({"cache_control", "cachePoint", "prompt_cache_breakpoint"})
_STREAM_USAGE_FIELD = "include_usage"
_REJECTION_STATUSES = (400, 403, 422)  # Bedrock denies access to a model that has no cache.
_MAX_SEARCH_BYTES = 4000


def get_rejected_fields(context: CallContext, constraints: Constraints, model: str | None) -> frozenset[str]:
    """Return the fields that the server has rejected for `model`, in this call or recently."""
    return constraints.rejected_fields | context.get_calibration(model).get_rejected_fields()


def can_add_breakpoints(context: CallContext, constraints: Constraints, model: str | None) -> bool:
    return not _is_body_signed(context) and _BREAKPOINT_FIELDS.isdisjoint(
        get_rejected_fields(context, constraints, model)
    )


def can_request_stream_usage(context: CallContext, constraints: Constraints, model: str | None) -> bool:
    return not _is_body_signed(context) and _STREAM_USAGE_FIELD not in get_rejected_fields(context, constraints, model)


def _is_body_signed(context: CallContext) -> bool:
    """Return whether the client's AWS signature covers the body, so that any change would invalidate it."""
    return context.http_request.headers.get("authorization", "").startswith("AWS4-")


def find_rejected_field(context: CallContext, prepared: PreparedRequest, result: RoundResult) -> str | None:
    """Return the field that the provider's error objects to, if windowfit added it and the client did not."""
    if result.status not in _REJECTION_STATUSES or result.error_body is None:
        return None
    rejected_fields = get_rejected_fields(context, prepared.constraints, result.report.model)
    for name, pattern in prepared.fit_input.request.format.rejection_patterns.items():
        quoted_name = f'"{name}"'.encode()
        is_added = quoted_name in result.request_body and quoted_name not in context.http_request.body
        if is_added and name not in rejected_fields and re.search(pattern, result.error_body[:_MAX_SEARCH_BYTES]):
            return name
    return None
