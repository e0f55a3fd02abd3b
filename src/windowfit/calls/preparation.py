"""Stage 3: fits the client's request to its budget, the model's calibration and the call's `Constraints`."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

from windowfit.budget import Budget, to_model_table
from windowfit.calls.added_fields import can_add_breakpoints
from windowfit.calls.auxiliary_requests import create_stage_services, create_summarizer, fetch_token_count
from windowfit.calls.calibration import UsageSnapshot, correct_input_budget, is_text_only
from windowfit.calls.context import CallContext
from windowfit.calls.conversation_state import ConversationState
from windowfit.calls.discovery import discover_window
from windowfit.calls.errors import CostExceeded
from windowfit.calls.values import Constraints, FitInput, PreparedRequest
from windowfit.catalog.request_limits import RequestLimits
from windowfit.errors import DoesNotFit
from windowfit.fitting.limits import Limits, resolve_limits
from windowfit.fitting.pipeline import fit_request
from windowfit.fitting.report import Fitted, Report
from windowfit.flow import Flow, run_in_thread
from windowfit.formats.base import ParsedRequest
from windowfit.options import FitOptions

# The most by which an upper bound is assumed to exceed the real count, as a share of the input budget.
_MAX_OVERESTIMATE_RATIO = 0.4
# `remote_count` applies to a request that fills at least this share of the input budget.
_REMOTE_COUNT_RATIO = 1 - _MAX_OVERESTIMATE_RATIO / 2


def prepare_first_request(context: CallContext, request: ParsedRequest, can_expand: bool) -> Flow[PreparedRequest]:
    """Discover the model's window, restore the conversation's state, and fit `request`."""
    constraints = Constraints(can_provider_drop_reasoning=request.can_provider_drop_reasoning())
    options = replace(context.options.fit_options, adds_cache_breakpoints=True, can_expand=can_expand)
    flow = _prepare_first_request(context, request, options, constraints)
    return _offload_if_slow(flow, context, request, options)


def prepare_request(context: CallContext, fit_input: FitInput, constraints: Constraints) -> Flow[PreparedRequest]:
    """Fit `fit_input` under `constraints` and the current calibration. Raise `DoesNotFit` or `CostExceeded`."""
    if constraints.output_limit:
        fit_input = replace(fit_input, request=fit_input.request.with_output_limit(constraints.output_limit))
    flow = _Preparation(context, fit_input, constraints).prepare_request()
    return _offload_if_slow(flow, context, fit_input.request, fit_input.options)


def shrink_request(context: CallContext, prepared: PreparedRequest, max_input: int) -> Flow[PreparedRequest]:
    """Fit the client's request to `max_input` tokens of the same model, for a round that has to append to it."""
    fit_input = prepared.fit_input
    model = prepared.fitted.report.model
    budget = resolve_round_budget(context, prepared.constraints, model)
    budget = replace(budget, max_input=max(max_input, 1), fallback_models=())
    flow = _Preparation(context, fit_input, prepared.constraints).fit_to_budget(
        fit_input.request.with_model(model), budget
    )
    return _offload_if_slow(flow, context, fit_input.request, fit_input.options)


def resolve_round_budget(context: CallContext, constraints: Constraints, model: str | None) -> Budget:
    """Return the calibrated budget of `model`, limited by `constraints` and the remaining cost.

    Raise `CostExceeded` if `max_cost` is spent.
    """
    budget = context.get_calibrated_budget(model)
    overrides: dict[str, Any] = {}
    if budget.overflow == "stages":
        overrides["overflow"] = "refuse"
    if not can_add_breakpoints(context, constraints, model):
        overrides["cache_breakpoints"] = False
    if max_input := constraints.max_input_by_model.get(model):
        overrides["max_input"] = min(max_input, budget.max_input or max_input)
    if (remaining_cost := context.ledger.remaining_cost) is not None:
        if remaining_cost <= 0:
            raise CostExceeded("max_cost is spent. Raise it.")
        overrides["max_cost"] = remaining_cost
    return replace(budget, **overrides) if overrides else budget


def _offload_if_slow[T](flow: Flow[T], context: CallContext, request: ParsedRequest, options: FitOptions) -> Flow[T]:
    """Loading a tokenizer, ranking and lore all take too long to run on an event loop."""
    is_slow = context.needs_thread or options.documents or options.rank or options.lore is not None
    if is_slow or context.budget.embedding_model or not context.get_calibration(request.model).is_tokenizer_loaded:
        return run_in_thread(flow)
    return flow


def _prepare_first_request(
    context: CallContext, request: ParsedRequest, options: FitOptions, constraints: Constraints
) -> Flow[PreparedRequest]:
    yield from discover_window(context, request.model)
    if summary_model := context.options.summary_model:
        summarizer = yield from create_summarizer(context, request, summary_model)
        options = replace(options, summarize=summarizer)
    elif options.summarize and (limiter := context.ledger.quota_limiter):
        from windowfit.calls.metered_summarizer import create_metered_summarizer

        options = replace(options, summarize=create_metered_summarizer(context, limiter, options.summarize))
    conversation = ConversationState(context, request.prompt)
    if options.summarize or options.lore is not None:
        options = yield from conversation.restore_options(options)
    fit_input = FitInput(request=request, client_request=request, options=options, conversation=conversation)
    prepared = yield from _Preparation(context, fit_input, constraints).prepare_request()
    context.get_calibration(request.model).is_tokenizer_loaded = True
    return prepared


class _Preparation:
    """One run of stage 3. It may fit several times, and keeps the summary and limits that each attempt produces."""

    def __init__(self, context: CallContext, fit_input: FitInput, constraints: Constraints) -> None:
        self._context = context
        self._input = fit_input
        self._constraints = constraints

    def prepare_request(self) -> Flow[PreparedRequest]:
        try:
            prepared = yield from self._prepare_uncut()
            if prepared is None:
                prepared = yield from self._fit_and_verify()
        except DoesNotFit:
            if self._context.get_calibrated_budget(self._input.request.model).overflow != "stages":
                raise
            yield from self._read_in_stages()
            prepared = yield from self._fit_and_verify()
        if self._input.stage_cuts:
            report = _add_stages_to_report(prepared.fitted.report, self._input)
            prepared = replace(prepared, fitted=replace(prepared.fitted, changed=True, report=report))
        self._context.recorder.set_fitted(prepared.fitted)
        yield from self._input.conversation.save_state(prepared.fitted)
        return prepared

    def fit_to_budget(self, request: ParsedRequest, budget: Budget) -> Flow[PreparedRequest]:
        """Fit `request` once, and keep any summary that this writes."""
        options = self._input.options
        if self._constraints.can_provider_drop_reasoning:
            options = replace(options, unbind_reasoning=False)
        if any(limits := self._get_observed_limits(request)):
            options = replace(options, observed_limits=limits)
        fitted = yield from fit_request(request, budget, options)
        if options.summarize:
            self._input = replace(self._input, options=replace(self._input.options, summary=fitted.summary))
            if fitted.report.summary_tokens and not self._context.options.summary_model:
                self._context.ledger.add_external_cost(fitted.report.summary_cost)
        return self._build_result(fitted, fitted.report)

    def _build_result(self, fitted: Fitted, estimate: Report) -> PreparedRequest:
        return PreparedRequest(fit_input=self._input, constraints=self._constraints, fitted=fitted, estimate=estimate)

    def _get_observed_limits(self, request: ParsedRequest) -> RequestLimits:
        limits = self._context.get_calibration(request.model).get_request_limits()
        return limits.intersect(self._constraints.request_limits)

    def _resolve_budget(self, model: str | None) -> Budget:
        return resolve_round_budget(self._context, self._constraints, model)

    def _read_in_stages(self) -> Flow[None]:
        from windowfit.calls.stages import read_in_stages
        from windowfit.fitting.citations.history import update_history_citations

        fit_input = self._input
        request = fit_input.request
        services = create_stage_services(self._context, request)
        result = yield from read_in_stages(request, self._resolve_budget(request.model), fit_input.options, services)
        fields = update_history_citations(request, result.request.fields)
        self._input = replace(
            fit_input,
            request=request.format.parse_request(fields, result.request.model),
            options=result.options,
            stage_cuts=(*fit_input.stage_cuts, *result.cuts),
            stage_report_notes=(*fit_input.stage_report_notes, result.report_note),
        )

    def _fit_with_fallbacks(self) -> Flow[PreparedRequest]:
        """Fit the request. The server is only queried about fallback models if needed, since a query may load them."""
        request = self._input.request
        budget = self._resolve_budget(request.model)
        if not budget.fallback_models:
            return (yield from self.fit_to_budget(request, budget))
        with suppress(DoesNotFit):
            return (yield from self.fit_to_budget(request, replace(budget, fallback_models=())))
        for model in budget.fallback_models:
            yield from discover_window(self._context, model)
        model_tables = {model: to_model_table(self._resolve_budget(model)) for model in budget.fallback_models}
        return (yield from self.fit_to_budget(request, replace(budget, models=model_tables)))

    def _fit_and_verify(self) -> Flow[PreparedRequest]:
        """Fit the request, and fit it to a lower budget only if the provider's count of the result would exceed it."""
        prepared = yield from self._fit_with_fallbacks()
        report = prepared.fitted.report
        actual_tokens = yield from self._predict_actual_tokens(prepared.fitted)
        if actual_tokens <= report.input_budget:
            return prepared
        max_input = correct_input_budget(report.input_budget, report.upper, actual_tokens)
        self._constraints = self._constraints.with_max_input(report.model, max_input)
        self._context.recorder.add_note("The provider counts more tokens than we do, so the input budget was lowered.")
        return (yield from self._fit_with_fallbacks())

    def _predict_actual_tokens(self, fitted: Fitted) -> Flow[int]:
        context = self._context
        report = fitted.report
        predicted_tokens = context.get_calibration(report.model).predict_billed_tokens(report.upper)
        is_near_limit = not report.exact and predicted_tokens >= report.input_budget * _REMOTE_COUNT_RATIO
        if is_near_limit and context.get_configured_budget(report.model).remote_count:
            remote_tokens = yield from fetch_token_count(context, self._input.request, fitted)
            return remote_tokens or predicted_tokens
        return predicted_tokens

    def _prepare_uncut(self) -> Flow[PreparedRequest | None]:
        """Return the request uncut if its last billed usage or the provider's count shows that it fits, or else None.

        This avoids cutting a request of which only the error margin exceeds the budget.
        """
        request = self._input.request
        snapshot = self._find_usage_snapshot()
        if not snapshot and not self._context.get_configured_budget(request.model).remote_count:
            return None
        budget = self._resolve_budget(request.model)
        has_added_text = self._input.options.adds_content or self._input.stage_cuts
        if budget.max_cost is not None or has_added_text or request.model in self._constraints.max_input_by_model:
            return None
        if any(self._get_observed_limits(request)) or self._input.options.hidden_steps:
            return None
        limits = resolve_limits(request, budget)
        try:
            options = replace(self._input.options, summarize=None)
            fitted = yield from fit_request(request, _relax_budget(budget, limits), options)
        except DoesNotFit:
            return None

        report = fitted.report
        actual_tokens = snapshot.extrapolate_tokens(report) if snapshot else None
        if not actual_tokens and budget.remote_count and not report.exact and report.upper > limits.input:
            actual_tokens = yield from fetch_token_count(self._context, request, fitted)
        if not actual_tokens:
            return None
        if actual_tokens > limits.input >= report.upper:
            max_input = correct_input_budget(limits.input, report.upper, actual_tokens)
            self._constraints = self._constraints.with_max_input(request.model, max_input)
        if actual_tokens > limits.input or report.output_reserve != limits.output:
            return None
        estimate = replace(report, window=limits.window, input_budget=limits.input)
        report = replace(estimate, upper=actual_tokens, input_tokens=min(estimate.input_tokens, actual_tokens))
        return self._build_result(replace(fitted, report=report), estimate)

    def _find_usage_snapshot(self) -> UsageSnapshot | None:
        request = self._input.request
        if not self._context.get_calibration(request.model).has_usage_snapshots or not is_text_only(request.prompt):
            return None
        return self._input.conversation.find_usage_snapshot(request.model)


def _relax_budget(budget: Budget, limits: Limits) -> Budget:
    """Return a budget that cuts nothing, and whose input limits are raised by the largest plausible overestimate."""
    extra_tokens = int(limits.input * _MAX_OVERESTIMATE_RATIO)
    input_limits = {"window": limits.window, "input_cap": limits.input_cap, "max_input": limits.max_input}
    overrides: dict[str, Any] = {name: tokens + extra_tokens for name, tokens in input_limits.items() if tokens}
    return replace(budget, overflow="refuse", fallback_models=(), **overrides)


def _add_stages_to_report(report: Report, fit_input: FitInput) -> Report:
    """Return `report` with the stages' cuts and notes, and with the section sizes from before the stages."""
    cuts = [*fit_input.stage_cuts, *report.cuts]
    original_sizes = Counter(report.before)
    for cut in fit_input.stage_cuts:
        original_sizes[cut.section] += cut.before
        original_sizes["documents"] -= cut.after
    positive_sizes = {section: tokens for section, tokens in original_sizes.items() if tokens > 0}
    notes = (*fit_input.stage_report_notes, *report.notes)
    return replace(report, notes=notes, _cuts=lambda: cuts, _before=lambda: positive_sizes)
