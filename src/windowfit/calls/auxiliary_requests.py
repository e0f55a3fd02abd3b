"""Requests that windowfit sends to the client's upstream with the client's credentials: summaries, stages and counts.

`source_request` is always the client's request, from which an auxiliary request takes its format and its URL.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from windowfit import catalog
from windowfit.budget import Budget
from windowfit.calls.context import CallContext
from windowfit.calls.discovery import discover_window
from windowfit.calls.errors import UpstreamError
from windowfit.calls.http import HttpRequest, build_auxiliary_headers, build_json_head, build_response_head
from windowfit.calls.round import Round
from windowfit.errors import DoesNotFit
from windowfit.fitting.limits import resolve_limits
from windowfit.fitting.pipeline import fit_request
from windowfit.fitting.report import Fitted
from windowfit.flow import Flow, run_in_thread
from windowfit.formats.base import ParsedRequest
from windowfit.formats.json_fields import encode_json
from windowfit.formats.overflow import extract_error_message
from windowfit.formats.response import ResponseParser, get_token_count
from windowfit.options import FitOptions

if TYPE_CHECKING:
    from windowfit.calls.stages import StageServices
    from windowfit.fitting.summaries import Summarizer, SummaryResponse

_NO_EDIT_OPTIONS = FitOptions(unbind_reasoning=False)
_SCHEMA_REJECTION_STATUSES = (400, 422)


def measure_request(request: ParsedRequest, budget: Budget) -> Flow[Fitted]:
    """Return `request` with its report and with no input cut. Raise `DoesNotFit` if it exceeds `budget`."""
    sections = {name: section for name, section in budget.sections.items() if name == "output"}
    strict_budget = replace(budget, overflow="refuse", sections=sections, fallback_models=())
    return fit_request(request, strict_budget, _NO_EDIT_OPTIONS)


def send_auxiliary_request(
    context: CallContext, source_request: ParsedRequest, request: ParsedRequest, budget: Budget | None = None
) -> Flow[ResponseParser]:
    """Send `request` as a round of the call, and return its complete reply. Raise `UpstreamError` if it is rejected."""
    # The ledger holds all rounds to `max_cost`, and `request` already has its output limit.
    budget = replace(budget or context.get_calibrated_budget(request.model), max_cost=None, sections={})
    fitted = yield from run_in_thread(measure_request(request, budget))
    fields = request.format.disable_streaming(fitted.request)
    headers = build_auxiliary_headers(context.http_request.headers)
    if request.can_provider_drop_reasoning():
        fields, headers = request.format.enable_reasoning_drop(fields, headers)
    target = _build_target(context, source_request, request.model)

    auxiliary_round = Round(context, request.format, fitted.report)
    http_request = HttpRequest("POST", target, headers, encode_json(fields))
    yield from auxiliary_round.send_request(http_request, is_stream_requested=False)
    while (yield from auxiliary_round.read_frames()):
        pass
    result = auxiliary_round.get_result()
    if result.error_body is None:
        return result.reply

    if result.overflow and result.overflow.limit:
        context.get_calibration(request.model).set_limit(result.overflow.setting_name, result.overflow.limit)
    if result.status >= 300:
        response = build_response_head(auxiliary_round.response, result.error_body)
    else:
        response = build_json_head(502, result.error_body)
    message = extract_error_message(result.error_body)
    raise UpstreamError(f"The provider answered {response.status}: {message}", response)


def _build_target(context: CallContext, source_request: ParsedRequest, model: str | None) -> str:
    target = context.http_request.target
    if model and model != source_request.model:
        target = context.route.replace_model(target, model)
    return source_request.format.build_non_streaming_target(target)


def create_stage_services(context: CallContext, source_request: ParsedRequest) -> StageServices:
    from windowfit.calls.stages import StageServices

    path, _, _ = source_request.format.build_non_streaming_target(context.http_request.target).partition("?")
    return StageServices(
        server=context.upstream.origin + path,
        send_request=partial(send_auxiliary_request, context, source_request),
        check_cost=context.ledger.check_cost,
        load_state=context.load_state,
        save_state=context.save_state,
        report_progress=context.options.progress,
    )


def create_summarizer(context: CallContext, source_request: ParsedRequest, model: str) -> Flow[Summarizer]:
    """Return a summariser that calls `model` on the client's upstream."""
    from windowfit.fitting.summaries import Summarizer

    if model != source_request.model:
        with suppress(Exception):  # If the server is down, the client's own request will report it.
            yield from discover_window(context, model)
    budget = context.get_calibrated_budget(model)
    if budget.window or budget.input_cap or catalog.lookup(model):
        budget = replace(budget, max_input=None)  # `max_input` limits the conversation, and not the model.
    else:
        source_limits = resolve_limits(source_request, context.get_calibrated_budget(source_request.model))
        budget = replace(budget, window=source_limits.window)
    budget = replace(budget, max_cost=None, sections={}, output=None)
    return Summarizer(partial(_request_summary, context, source_request, model, budget), model, budget)


def _request_summary(
    context: CallContext, source_request: ParsedRequest, model: str, budget: Budget, prompt: str, output_limit: int
) -> Flow[SummaryResponse]:
    from windowfit.fitting.summaries import SummaryResponse, build_summary_schema

    if schema := build_summary_schema(model, output_limit):
        try:
            request = source_request.build_auxiliary_request(model, prompt, output_limit, schema=schema)
            reply = yield from send_auxiliary_request(context, source_request, request, budget)
            return SummaryResponse.from_parser(reply)
        except UpstreamError as error:
            if error.status not in _SCHEMA_REJECTION_STATUSES:  # Not every server accepts a schema.
                raise
        except DoesNotFit:  # The prompt was sized without the schema.
            pass
    request = source_request.build_auxiliary_request(model, prompt, output_limit)
    reply = yield from send_auxiliary_request(context, source_request, request, budget)
    return SummaryResponse.from_parser(reply)


def fetch_token_count(context: CallContext, source_request: ParsedRequest, fitted: Fitted) -> Flow[int]:
    """Return the provider's count of the input of `fitted`, or 0 if it gives none."""
    model = fitted.report.model
    wire_format = source_request.format
    path, separator, query = _build_target(context, source_request, model).partition("?")
    count_request = wire_format.parse_request(fitted.request, model).build_count_request(path)
    if count_request is None:
        return 0
    count_path, fields = count_request
    try:
        target = count_path + separator + query
        response_fields = yield from context.upstream.fetch_json(target, context.http_request.headers, fields)
    except Exception:  # The call continues with the local count.
        return 0
    return get_token_count(response_fields, wire_format.token_count_key)
