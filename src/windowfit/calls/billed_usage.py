"""Compares the input that a provider billed with the estimate, to calibrate counts and to detect truncation."""

from windowfit.calls.calibration import (
    UsageSnapshot,
    has_server_side_input,
    is_at_window_boundary,
    is_text_only,
    is_usage_below_estimate,
)
from windowfit.calls.context import CallContext
from windowfit.calls.values import PreparedRequest

_MIN_WINDOW_TOKENS = 256


def observe_billed_input(context: CallContext, prepared: PreparedRequest, billed_tokens: int) -> bool:
    """Update the model's calibration. Return True if `billed_tokens` is a limit at which the server truncates."""
    request = prepared.fit_input.request
    report = prepared.fitted.report
    if not (is_usage_below_estimate(report, billed_tokens) and is_text_only(request.prompt)):
        _calibrate_count(context, prepared, billed_tokens)
        return False
    context.recorder.set_silently_cut(True)
    context.recorder.add_warning(
        f"The server billed {billed_tokens:,} of about {report.input_tokens:,} input tokens, so it seems to have cut "
        "the prompt. Set `window` to its real context size."
    )
    can_retry = context.budget.retry_silent_cut and billed_tokens >= _MIN_WINDOW_TOKENS
    if not (can_retry or is_at_window_boundary(billed_tokens, report.window)):
        return False
    context.get_calibration(report.model).set_limit("input_cap", billed_tokens)
    return True


def _calibrate_count(context: CallContext, prepared: PreparedRequest, billed_tokens: int) -> None:
    fit_input = prepared.fit_input
    prompt = fit_input.request.prompt
    estimate = prepared.estimate
    if has_server_side_input(prompt):
        return
    calibration = context.get_calibration(estimate.model)
    calibration.add_usage(estimate, billed_tokens)

    # A snapshot is useful if the conversation fills half of the budget, and its count is an estimate.
    is_snapshot_useful = not estimate.exact and estimate.upper * 2 >= estimate.input_budget
    has_added_text = fit_input.options.adds_content or fit_input.stage_cuts
    is_input_unchanged = not has_added_text and all(cut.section == "output" for cut in estimate.cuts)
    is_usage_plausible = billed_tokens * 2 >= estimate.upper
    if is_snapshot_useful and is_input_unchanged and is_usage_plausible and is_text_only(prompt):
        calibration.has_usage_snapshots = True
        snapshot = UsageSnapshot.from_report(estimate, billed_tokens)
        fit_input.conversation.save_usage_snapshot(fit_input.request.model, snapshot)
