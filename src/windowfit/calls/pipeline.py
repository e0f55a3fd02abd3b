"""Runs the stages of a call, from the client's bytes to the last chunk of its response."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from windowfit.calls.calibration import MAX_MODEL_NAME_CHARACTERS
from windowfit.calls.caps import can_forward_uncounted, check_keys, has_cap, resolve_billed_model
from windowfit.calls.context import CallContext, CallOptions
from windowfit.calls.errors import UpstreamError
from windowfit.calls.http import JSON_CONTENT_TYPE, build_response_head, get_content_type, remove_body_headers
from windowfit.calls.outline_response import can_use_outline, prepare_outline_request, write_outline_response
from windowfit.calls.preparation import prepare_first_request
from windowfit.calls.reply_loop import write_response
from windowfit.calls.response_aliases import resolve_response_alias
from windowfit.calls.response_writer import CallFlow
from windowfit.calls.retry import send_with_retries
from windowfit.calls.round import check_json_complete
from windowfit.calls.step_down import send_within_quotas
from windowfit.calls.uncut_usage import report_uncut_usage
from windowfit.errors import InvalidInput, WindowfitError
from windowfit.flow import Flow, run_in_thread
from windowfit.formats import parse_request
from windowfit.formats.base import ParsedRequest
from windowfit.formats.json_fields import Json, encode_json
from windowfit.formats.request_json import parse_request_json

type OptionsResolver = Callable[[Json], CallOptions]
"""Returns the options for a request body. It may remove its own fields from the body."""


class ParsedCall(NamedTuple):
    context: CallContext
    request: ParsedRequest | None
    """None if the request cannot be fitted, and may be forwarded unchanged."""


def run_call(context: CallContext, resolve_options: OptionsResolver | None) -> CallFlow[None]:
    """Yield the steps of the call and its response."""
    context, request = yield from context.run_computation(partial(parse_call, context, resolve_options))
    if request is None:
        return (yield from _forward_unfitted_request(context))
    if fields := (yield from resolve_response_alias(context, request)):
        context = _replace_body(context, fields)
        request = request.format.parse_request(fields, request.model)
    context.ledger.set_max_cost(context.budget.max_cost)
    context.ledger.set_quotas(context.budget.quotas, context.options.tenant, context.options.tags)
    try:
        response_flow = yield from send_within_quotas(context, request, _start_response)
    except UpstreamError as error:
        # The client gets the provider's own error, from which its SDK can tell whether to retry.
        yield error.response
        return None
    if context.budget.report_uncut_usage:
        response_flow = report_uncut_usage(context, request, response_flow)
    return (yield from response_flow)


def _start_response(context: CallContext, request: ParsedRequest) -> Flow[CallFlow[None]]:
    """Fit and send `request`, and return the flow that writes the response."""
    if context.budget.length_policy == "outline" and can_use_outline(request):
        prepared = yield from prepare_outline_request(context, request)
        return write_outline_response(context, prepared)
    prepared = yield from prepare_first_request(context, request, can_expand=request.can_hide_calls())
    source = prepared.fitted._expansion_source
    if source is None or not source.is_tool_added:
        delivery = yield from send_with_retries(context, prepared, is_first_request=True)
        return write_response(context, delivery)
    from windowfit.calls.expansion.loop import ExpansionLoop

    loop = ExpansionLoop(context, source)
    flow = loop.prepare_first_round(prepared)
    prepared = yield from run_in_thread(flow) if context.needs_thread else flow
    delivery = yield from send_with_retries(context, prepared, is_first_request=True)
    return loop.write_response(delivery)


def parse_call(context: CallContext, resolve_options: OptionsResolver | None) -> ParsedCall:
    """Stage 2: return the client's request, and `context` completed with what its body says.

    Raise `InvalidInput` if the request is malformed and cannot be left to the provider.
    """
    fields, has_duplicate_keys = parse_request_json(context.http_request.body)
    if resolve_options:
        context = _apply_options(context, resolve_options, fields or {})
    if fields and has_duplicate_keys and has_cap(context.options):
        context = _replace_body(context, fields)  # The upstream must read the values that are counted.
    route = context.route
    model = resolve_billed_model(context, fields or {})
    if model and len(model) > MAX_MODEL_NAME_CHARACTERS:
        raise InvalidInput(f"The model's name is past the limit of {MAX_MODEL_NAME_CHARACTERS:,} characters.")
    is_streaming = route.is_stream_requested(fields or {})
    context = replace(context, model=model, budget=context.options.budget.for_model(model), is_streaming=is_streaming)
    context.recorder.set_request(model, is_streaming)

    # The path may contain a key, and a parser's error may quote the prompt, so the record has neither.
    if route.format is None:
        if not can_forward_uncounted(context):
            remedy = "use a client that is not wrapped" if context.options.is_trusted else "add it to uncapped_paths"
            raise InvalidInput(
                "windowfit cannot count the requests of this path, and a cap is set. "
                f"Use a path that windowfit fits, such as /v1/chat/completions, or {remedy}."
            )
        context.recorder.mark_unfitted("its path takes a format that windowfit does not read")
        return ParsedCall(context, None)
    check_keys(context, fields or {})
    if fields and not route.format.is_generation_request(fields):
        context.recorder.mark_unfitted("it generates no text")
        return ParsedCall(context, None)
    try:
        if fields is None:
            raise InvalidInput("The request's body is not a JSON object.")
        request = parse_request(route.format.normalize_http_body(fields), route.api, model)
        return ParsedCall(replace(context, requested_window=request.requested_window), request)
    except InvalidInput:
        options = context.options.fit_options
        if options.adds_content or not can_forward_uncounted(context):
            raise
        context.recorder.mark_unfitted(f"it is not a valid {route.api} request")
        return ParsedCall(context, None)


def _apply_options(context: CallContext, resolve_options: OptionsResolver, fields: Json) -> CallContext:
    """Return `context` with the options for `fields`, and with a new body if resolving them removed a field."""
    field_count = len(fields)
    try:
        options = resolve_options(fields)
    except WindowfitError:
        with suppress(WindowfitError):  # The record of the refusal still belongs to its tenant.
            default_options = resolve_options({})
            context.recorder.set_caller(default_options.tenant, default_options.tags)
        raise
    context.recorder.set_caller(options.tenant, options.tags)
    if len(fields) != field_count:
        context = _replace_body(context, fields)
    return replace(context, options=options)


def _replace_body(context: CallContext, fields: Json) -> CallContext:
    request = context.http_request
    headers = remove_body_headers(request.headers)
    return replace(context, http_request=replace(request, headers=headers, body=encode_json(fields)))


def _forward_unfitted_request(context: CallContext) -> CallFlow[None]:
    response = yield from context.upstream.send_request(context.http_request)
    if get_content_type(response).startswith(JSON_CONTENT_TYPE) and not context.is_streaming:
        body = yield from context.upstream.read_body(response)
        check_json_complete(response, body)
        yield build_response_head(response, body)
        return
    yield build_response_head(response, None)
    while chunk := (yield response.read):
        yield chunk
