"""Applies `on_length="outline"`: writes a reply section by section, and sends it to the client as one response."""

from dataclasses import replace

from windowfit.calls.auxiliary_requests import create_stage_services
from windowfit.calls.context import CallContext
from windowfit.calls.errors import UpstreamError
from windowfit.calls.http import ResponseHead, build_json_head
from windowfit.calls.preparation import prepare_first_request, prepare_request, resolve_round_budget
from windowfit.calls.response_writer import BufferedResponseWriter, CallFlow, ResponseWriter, StreamingResponseWriter
from windowfit.calls.stream_limiter import StreamLimiter
from windowfit.calls.values import PreparedRequest
from windowfit.counting import get_token_counter
from windowfit.fitting.limits import resolve_limits
from windowfit.flow import Flow, read_next_output
from windowfit.formats.base import ParsedRequest


def can_use_outline(request: ParsedRequest) -> bool:
    """Return False if the reply may call a tool, is a single value, is prefilled or is stored by the server."""
    can_call_tools = request.prompt.tools and request.prompt.tool_choice != "none"
    return not (
        can_call_tools
        or request.requires_complete_response()
        or request.get_prefill()
        or request.has_server_conversation
    )


def prepare_outline_request(context: CallContext, request: ParsedRequest) -> Flow[PreparedRequest]:
    """Fit `request` so that input remains for the outline and for the end of the previous section."""
    from windowfit.calls.stages import get_outline_reserve

    prepared = yield from prepare_first_request(context, request, can_expand=False)
    report = prepared.fitted.report
    budget = resolve_round_budget(context, prepared.constraints, report.model)
    limits = resolve_limits(prepared.fit_input.request.with_model(report.model), budget)
    max_input = report.input_budget - get_outline_reserve(limits)
    if report.upper <= max_input:
        return prepared
    constraints = prepared.constraints.with_max_input(report.model, max_input)
    prepared = yield from prepare_request(context, prepared.fit_input, constraints)
    # The requests for the sections use the reserve, so the lower limit does not apply to them.
    return replace(prepared, constraints=replace(prepared.constraints, max_input_by_model={}))


def write_outline_response(context: CallContext, prepared: PreparedRequest) -> CallFlow[None]:
    """Request the outline and each section, and write the sections to the client as they are finished."""
    from windowfit.calls.stages import OutlineWriter

    source_request = prepared.fit_input.request
    request = source_request.format.parse_request(prepared.fitted.request, prepared.fitted.report.model)
    budget = resolve_round_budget(context, prepared.constraints, request.model)
    writer = _create_writer(context, request)
    limiter = None
    if context.is_streaming and isinstance(budget.stream_cap, int):
        counter = get_token_counter(request.model, request.api, budget.tokenizer)
        limiter = StreamLimiter(budget.stream_cap, counter.count_estimate)

    sections = OutlineWriter(request, budget).write_sections(create_stage_services(context, source_request))
    try:
        while (text := (yield from read_next_output(sections))) is not None:
            allowed_length = limiter.consume_text(text) if limiter else len(text)
            context.recorder.mark_first_token()
            yield from writer.write_text(text[:allowed_length])
            if allowed_length < len(text):
                return (yield from writer.write_end("length"))
        return (yield from writer.write_end("stop"))
    except UpstreamError as error:
        if writer.has_sent_head:
            raise
        yield error.response


def _create_writer(context: CallContext, request: ParsedRequest) -> ResponseWriter:
    """No provider response is forwarded, so the response's form is derived from the request."""
    encoder = request.format.create_response_encoder(request.fields, request.model)
    if not context.is_streaming:
        return BufferedResponseWriter(context, encoder, build_json_head(200, None))
    framing = request.format.create_stream_framing(context.http_request.target)
    head = ResponseHead(200, [("content-type", framing.content_type)], None)
    return StreamingResponseWriter(context, encoder, head, framing)
