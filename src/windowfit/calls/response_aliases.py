"""Lets a client refer to a response that the server stores in another form than the client received.

Only the last round has the end of the reply on the server, but SDKs reject a stream whose id changes. And a stored
response can have hidden calls, each of which needs a result in the request that refers to it.
"""

from collections.abc import Sequence
from hashlib import sha256

from windowfit.calls.context import CallContext
from windowfit.flow import Flow
from windowfit.formats.base import ParsedRequest
from windowfit.formats.hidden_calls import HiddenCall
from windowfit.formats.json_fields import Json

_UNANSWERED_RESULT = "Not run, because it was called together with another tool. Call it by itself."


def save_response_alias(context: CallContext, client_id: str | None, stored_id: str | None) -> Flow[None]:
    """Record that the response which the client knows as `client_id` is stored as `stored_id`."""
    if isinstance(client_id, str) and isinstance(stored_id, str) and client_id != stored_id:
        yield from context.save_state(_build_key(client_id), stored_id)


def save_joined_alias(context: CallContext, client_id: str | None, last_id: str | None) -> Flow[None]:
    """Like `save_response_alias`, for a `last_id` that may itself be an alias."""
    if isinstance(last_id, str) and client_id != last_id:
        key = _build_key(last_id)
        yield from save_response_alias(context, client_id, (yield from context.load_state([key])).get(key, last_id))


def save_unanswered_calls(context: CallContext, client_id: str | None, calls: Sequence[HiddenCall]) -> Flow[None]:
    """Record that the stored response has `calls` besides those that the client answers."""
    if isinstance(client_id, str):
        yield from context.save_state(_build_key(client_id, "calls"), [[call.id, call.name] for call in calls])


def resolve_response_alias(context: CallContext, request: ParsedRequest) -> Flow[Json | None]:
    """Return the fields of `request` as its stored previous response requires them, or None if they are that."""
    wire_format = request.format
    field_name = wire_format.previous_response_key
    client_id = request.fields.get(field_name) if field_name else None
    if not field_name or not isinstance(client_id, str):
        return None
    alias_key, calls_key = _build_key(client_id), _build_key(client_id, "calls")
    values = yield from context.load_state([alias_key, calls_key])
    if not values:
        return None
    fields = request.fields | {field_name: values.get(alias_key, client_id)}
    if calls_key in values:
        results = [(HiddenCall(call_id, name, ""), _UNANSWERED_RESULT) for call_id, name in values[calls_key]]
        result_messages = wire_format.create_step_writer().build_result_messages(results)
        fields[wire_format.messages_key] = [*result_messages, *request.raw_messages]
    return fields


def _build_key(response_id: str, kind: str = "response") -> str:
    return f"{kind}:" + sha256(response_id.encode(errors="replace")).hexdigest()[:32]
