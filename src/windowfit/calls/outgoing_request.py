"""Builds the HTTP request of a round from the fitted request."""

from typing import NamedTuple

from windowfit.calls.added_fields import can_request_stream_usage, get_rejected_fields
from windowfit.calls.context import CallContext
from windowfit.calls.http import HttpRequest, remove_body_headers, remove_single_use_headers
from windowfit.calls.values import PreparedRequest
from windowfit.formats.request_json import encode_request_json


class OutgoingRequest(NamedTuple):
    http_request: HttpRequest
    has_added_usage: bool = False
    """Whether it asks for a usage event that the client did not ask for."""


def build_outgoing_request(context: CallContext, prepared: PreparedRequest, is_first_request: bool) -> OutgoingRequest:
    """Return the request to send. It has the client's own bytes if nothing needs to change."""
    original = context.http_request
    request = prepared.fit_input.request
    model = prepared.fitted.report.model
    fields = prepared.fitted.request
    if can_request_stream_usage(context, prepared.constraints, model):
        fields = request.format.request_stream_usage(fields)
    has_added_usage = fields is not prepared.fitted.request
    if is_first_request and not prepared.fitted.changed and not has_added_usage:
        return OutgoingRequest(original)

    for name in get_rejected_fields(context, prepared.constraints, model):
        fields = request.format.replace_rejected_field(fields, name)
    if item_ids := prepared.constraints.unpaired_reasoning_ids:
        fields = request.format.remove_reasoning_items(fields, item_ids)
    headers = remove_body_headers(original.headers) if is_first_request else remove_single_use_headers(original.headers)
    if prepared.constraints.can_provider_drop_reasoning:
        fields, headers = request.format.enable_reasoning_drop(fields, headers)
    target = original.target
    if model and model != request.model:
        target = context.route.replace_model(target, model)
        if "model" in fields:
            fields = fields | {"model": model}
    return OutgoingRequest(HttpRequest(original.method, target, headers, encode_request_json(fields)), has_added_usage)
