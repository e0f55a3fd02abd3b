"""Stage 6 for a rejected or truncated request: sends it again, smaller or without its invalidated reasoning."""

from dataclasses import replace
from typing import NamedTuple

from windowfit.calls.added_fields import find_rejected_field
from windowfit.calls.calibration import has_server_side_input, is_text_only
from windowfit.calls.context import CallContext
from windowfit.calls.errors import CostExceeded
from windowfit.calls.preparation import prepare_request
from windowfit.calls.round import Round, send_round
from windowfit.calls.size_rejection import infer_request_limits
from windowfit.calls.values import Finish, PreparedRequest, Retry, RoundResult
from windowfit.errors import DoesNotFit
from windowfit.fitting.report import Report
from windowfit.flow import Flow
from windowfit.formats.overflow import Overflow, is_request_size_error

_MAX_RETRY_COUNT = 2
# The share of the input that is kept after an overflow error that states no size.
_DEFAULT_SHRINK_RATIO = 0.7
# The bounds on that share if the error states the size.
_MIN_SHRINK_RATIO = 0.5
_MAX_SHRINK_RATIO = 0.95


class Delivery(NamedTuple):
    """A request and its round: the one that the provider accepted, or else the last that it rejected."""

    prepared: PreparedRequest
    round: Round


def send_with_retries(context: CallContext, prepared: PreparedRequest, *, is_first_request: bool) -> Flow[Delivery]:
    """Send `prepared`, and retry at most twice.

    If the server truncated the input and no smaller request fits, raise `DoesNotFit` or `CostExceeded`.
    """
    is_edited = prepared.fitted.changed
    for retry_count in range(_MAX_RETRY_COUNT + 1):
        sent_round = yield from send_round(context, prepared, is_first_request=is_first_request and retry_count == 0)
        result = sent_round.get_result()
        _update_limits(context, prepared, result, is_retry=retry_count > 0)
        step = choose_retry(context, prepared, result, is_edited)
        if isinstance(step, Finish) or retry_count == _MAX_RETRY_COUNT:
            break
        if step.reason in ("reasoning_drop_unsupported", "rejected_field", "unpaired_reasoning"):
            prepared = yield from prepare_request(context, prepared.fit_input, step.constraints)
        elif step.reason in ("overflow", "request_limit", "truncated_input"):
            try:
                refitted = yield from prepare_request(context, prepared.fit_input, step.constraints)
            except DoesNotFit, CostExceeded:
                if step.reason == "truncated_input":  # The server reported no error, so windowfit has to.
                    raise
                break
            if step.reason == "request_limit":  # A marker can take more tokens than a small image.
                is_reduced = refitted.fitted.request != prepared.fitted.request
            else:
                is_reduced = _is_smaller_or_other_model(refitted.fitted.report, result.report)
            if not is_reduced:
                prepared = replace(refitted, fitted=prepared.fitted)
                break
            prepared = refitted
        # After a mismatch, the same request is sent again. Every retry asks the provider to drop reasoning, if it can.
        is_edited = True
        yield from sent_round.close()
        context.recorder.add_retry()
        context.recorder.set_silently_cut(False)
    context.recorder.set_fitted(prepared.fitted)
    return Delivery(prepared, sent_round)


def choose_retry(
    context: CallContext, prepared: PreparedRequest, result: RoundResult, is_edited: bool
) -> Finish | Retry:
    """Decide whether to send the request again. `is_edited` is whether it differed from the client's."""
    constraints = prepared.constraints
    if result.error_body is None:
        return Retry(constraints, "truncated_input") if _can_retry_truncation(context, result) else Finish()
    if limits := infer_request_limits(prepared, result):
        return Retry(replace(constraints, request_limits=limits.intersect(constraints.request_limits)), "request_limit")
    if result.overflow:
        ratio = _get_shrink_ratio(result.overflow, result.report, context.budget.margin)
        if ratio is not None:
            constraints = constraints.with_max_input(result.report.model, int(result.report.upper * ratio))
        return Retry(constraints, "overflow")
    if is_request_size_error(result.status, result.error_body):  # It has no attachments, so the text is too large.
        max_input = int(result.report.upper * _DEFAULT_SHRINK_RATIO)
        return Retry(constraints.with_max_input(result.report.model, max_input), "overflow")
    if field_name := find_rejected_field(context, prepared, result):
        return Retry(replace(constraints, rejected_fields=constraints.rejected_fields | {field_name}), "rejected_field")
    wire_format = prepared.fit_input.request.format
    if context.budget.expand:
        item_ids = wire_format.find_unpaired_reasoning(prepared.fitted.request, result.error_body)
        if item_ids - constraints.unpaired_reasoning_ids:
            item_ids |= constraints.unpaired_reasoning_ids
            return Retry(replace(constraints, unpaired_reasoning_ids=item_ids), "unpaired_reasoning")
    if constraints.can_provider_drop_reasoning:
        # An unedited request mismatches if an earlier turn of its conversation was edited.
        if not is_edited and wire_format.is_reasoning_mismatch(result.status, result.error_body):
            return Retry(constraints, "reasoning_mismatch")
        if is_edited and wire_format.is_reasoning_drop_unsupported(result.status, result.error_body):
            return Retry(replace(constraints, can_provider_drop_reasoning=False), "reasoning_drop_unsupported")
    return Finish()


def _can_retry_truncation(context: CallContext, result: RoundResult) -> bool:
    return result.is_input_truncated and context.budget.retry_silent_cut and not result.is_stream


def _get_shrink_ratio(overflow: Overflow, report: Report, margin: int) -> float | None:
    """Return the share of the input to keep, or None if applying the limit that `overflow` states is enough."""
    if not overflow.limit:
        return _DEFAULT_SHRINK_RATIO
    output_limit = 0 if overflow.is_input_limit else report.output_limit or 0
    next_output_limit = min(output_limit, overflow.limit // 2)
    actual_tokens = overflow.input_tokens
    if actual_tokens and actual_tokens > report.upper and actual_tokens + next_output_limit > overflow.limit:
        ratio = (overflow.limit - next_output_limit - margin) / actual_tokens
        return min(max(ratio, _MIN_SHRINK_RATIO), _MAX_SHRINK_RATIO)
    return None if report.upper + output_limit > overflow.limit else _DEFAULT_SHRINK_RATIO


def _is_smaller_or_other_model(report: Report, previous: Report) -> bool:
    """Return whether the refitted request has less input, a lower output limit or another model."""
    has_lower_output_limit = (report.output_limit or 0) < (previous.output_limit or 0)
    return report.upper < previous.upper or has_lower_output_limit or report.model != previous.model


def _update_limits(context: CallContext, prepared: PreparedRequest, result: RoundResult, is_retry: bool) -> None:
    """Keep, for later calls, the limit that an overflow error states, or a guessed limit once it has worked."""
    model = result.report.model
    if result.overflow and result.overflow.limit:
        context.get_calibration(model).set_limit(result.overflow.setting_name, result.overflow.limit)
    if not is_retry or result.error_body is not None or _can_retry_truncation(context, result):
        return
    if prepared.constraints.rejected_fields:
        context.get_calibration(model).add_rejected_fields(prepared.constraints.rejected_fields)
    if any(prepared.constraints.request_limits):
        context.get_calibration(model).set_request_limits(prepared.constraints.request_limits)
    max_input = prepared.constraints.max_input_by_model.get(model)
    prompt = prepared.fit_input.request.prompt
    # With other input than text, the overflow may have had a cause that later calls do not share.
    if max_input and not has_server_side_input(prompt) and is_text_only(prompt):
        context.get_calibration(model).set_limit("max_input", max_input)
