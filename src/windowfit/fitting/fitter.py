"""Runs the stages of one fit, for one choice of model, until an attempt fits."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from windowfit.budget import Budget
from windowfit.counting import Size
from windowfit.errors import DoesNotFit
from windowfit.fitting import media_limits
from windowfit.fitting.allocation import resolve_section_bounds
from windowfit.fitting.cache_plan import add_cache_breakpoints
from windowfit.fitting.conversation.turns import Conversation
from windowfit.fitting.cuts import Cut
from windowfit.fitting.error_messages import build_budget_error, build_section_error
from windowfit.fitting.expansion.tool import ExpansionSource, add_expand_tool
from windowfit.fitting.expected_cost import estimate_sent_usage, estimate_uncut_usage
from windowfit.fitting.hidden_steps import insert_steps
from windowfit.fitting.pinning import find_kept_results, resolve_kept_indexes
from windowfit.fitting.report import Fitted, Report
from windowfit.fitting.selection import FitPlan, SummaryState
from windowfit.fitting.targets import resolve_targets
from windowfit.flow import Flow
from windowfit.formats.base import ParsedRequest
from windowfit.formats.json_fields import Json
from windowfit.messages import Prompt
from windowfit.options import FitOptions

if TYPE_CHECKING:
    from windowfit.fitting.planner import Planner
    from windowfit.fitting.sections.base import FitContext

_MAX_PLAUSIBLE_BYTES_PER_TOKEN = 5
"""A conversation with at most this many bytes for each token of the budget may fit, so all of it is counted."""
# The sum of the turns can exceed the count of the whole request by this much.
_SUM_ERROR_DIVISOR = 20
_SUM_ERROR_TOKENS = 20
_SUM_ERROR_TOKENS_PER_RESULT = 8


@dataclass(frozen=True, slots=True)
class _FitAttempt:
    """A plan, the request that it gives, and that request's size."""

    plan: FitPlan
    fields: Json
    prompt: Prompt
    size: Size
    excess_tokens: int
    hidden_step_tokens: int = 0
    """The part of `size` that the plan does not account for."""

    def get_section_sizes(self) -> dict[str, int]:
        """Return the size of each section, with added texts moved from their host message to their own section."""
        sizes = dict(self.size.sections)
        for added in self.plan.added_texts:
            token_count = min(added.token_count, sizes[added.host_section])
            sizes[added.host_section] -= token_count
            sizes[added.section] = sizes.get(added.section, 0) + token_count
        return sizes


class Fitter:
    """Makes attempts for one request until one fits."""

    def __init__(
        self, request: ParsedRequest, budget: Budget, options: FitOptions, model_cut: Cut | None = None
    ) -> None:
        self._original = request
        self._request = request
        """The original, or the result of the edits that precede planning."""
        self._early_cuts: list[Callable[[], Iterable[Cut]]] = []
        """For each of those edits, a function that describes it."""
        self._options = options
        self._model_cut = model_cut
        self._model_requests = [request.with_model(model) for model in options.models] or [request]
        self._targets = resolve_targets(self._model_requests, budget, options.summarize is not None)
        self._budget = budget.for_model(self._targets.limits.model)
        if self._budget.embedding_model:
            self._options = replace(options, embedding_model=self._budget.embedding_model)
        self._conversation = self._index_conversation(request)
        self._planner: Planner | None = None
        self._may_remove_reasoning = options.unbind_reasoning
        self._is_tool_added = False
        self._attachments = media_limits.list_media(request.prompt.messages) if self._conversation.block_indexes else []
        self._request_limits = media_limits.resolve_request_limits(self._targets, budget, self._attachments)

    def run(self) -> Flow[Fitted]:
        if self._options.adds_content:
            self._remove_bound_reasoning()
        if self._budget.sections:  # Invalid bounds are an error even if the request fits.
            resolve_section_bounds(self._budget, self._targets.limits.limit_output_to_half_window().input)
        self._meet_request_limits()
        if attempt := (yield from self._fit_without_cuts()):
            return self._build_result(attempt)
        if self._budget.overflow == "refuse":
            raise self._build_error((yield from self._make_attempt(is_lossless=True)))

        self._remove_bound_reasoning()
        if self._remove_old_images() and (attempt := (yield from self._make_uncut_attempt())):
            return self._build_result(attempt)
        request_without_tool = self._request
        if self._budget.expand and self._options.can_expand and (request := add_expand_tool(self._request)):
            self._replace_request(request)
            self._is_tool_added = True
        attempt = yield from self._fit_with_cuts()
        if attempt.excess_tokens > 0 and self._is_tool_added and not self._options.hidden_steps:
            self._replace_request(request_without_tool)
            self._is_tool_added = False
            attempt = yield from self._fit_with_cuts()
        if attempt.excess_tokens > 0:
            needed_tokens = self._targets.limits.input + attempt.excess_tokens
            output = min(limits.lower_output_for(needed_tokens).output for limits, _ in self._targets.members)
            if output < self._targets.limits.output:
                self._targets = self._targets.lower_output(output, "to make room for what may not be cut")
                attempt = yield from self._fit_with_cuts()
        if attempt.excess_tokens > 0:
            raise self._build_error(attempt)
        return self._build_result(attempt)

    def _index_conversation(self, request: ParsedRequest, pinned_indexes: Collection[int] = ()) -> Conversation:
        kept_indexes = resolve_kept_indexes(self._original, self._options)
        kept_indexes += find_kept_results(self._original.prompt.messages, self._budget.keep_results)
        cuts_late_instructions = self._budget.late_instructions == "history"
        kept_indexes += pinned_indexes
        scorer = self._options.get_embedding_scorer()
        return Conversation(request, kept_indexes, cuts_late_instructions, self._targets.counter, scorer)

    def _remove_bound_reasoning(self) -> None:
        """An edit now, or on an earlier turn, invalidates reasoning that is bound to its prefix."""
        if not self._may_remove_reasoning:
            return
        self._may_remove_reasoning = False
        for model_request in self._model_requests:
            if request := model_request.remove_bound_reasoning():
                self._replace_request(request, partial(self._build_reasoning_cuts, request))
                return

    def _build_reasoning_cuts(self, edited: ParsedRequest) -> list[Cut]:
        count_prompt = self._targets.counter.count_prompt
        removed_tokens = max(count_prompt(self._original.prompt).tokens - count_prompt(edited.prompt).tokens, 0)
        return [Cut("history", "thinking", "dropped", removed_tokens, 0, "bound to a prefix that is edited")]

    def _meet_request_limits(self) -> None:
        """Replace old attachments until the image count and the byte size are within their limits."""
        if not self._attachments or self._budget.overflow == "refuse":
            return
        limits = self._request_limits
        if self._options.observed_limits:
            limits = limits.intersect(self._options.observed_limits)
        if omission := media_limits.select_for_limits(self._request, self._conversation, limits, self._budget.cache):
            self._remove_bound_reasoning()
            self._omit_attachments(omission)

    def _remove_old_images(self) -> bool:
        """Replace old images to save tokens. Return whether there were any."""
        if not self._attachments:
            return False
        omission = media_limits.select_for_tokens(self._request, self._conversation, self._targets, self._budget.cache)
        if omission:
            self._omit_attachments(omission)
        return omission is not None

    def _omit_attachments(self, omission: media_limits.Omission) -> None:
        edited = omission.edit_request(self._request)
        self._replace_request(edited, partial(omission.build_cuts, self._request, edited, self._targets.counter))

    def _replace_request(self, request: ParsedRequest, build_cuts: Callable[[], Iterable[Cut]] = tuple) -> None:
        self._request = request
        self._early_cuts.append(build_cuts)
        self._conversation = self._index_conversation(request)
        self._planner = None

    def _fit_without_cuts(self) -> Flow[_FitAttempt | None]:
        """Try the whole request, first with its own output limit and then with at most half the window for output."""
        limits = self._targets.limits
        half_output = min(limits.limit_output_to_half_window().output for limits, _ in self._targets.members)
        is_output_too_high = half_output < limits.output
        needs_uncut_attempt = is_output_too_high or self._budget.overflow == "refuse" or self._budget.expand
        if self._options.adds_content and not needs_uncut_attempt:
            return None  # The policies keep everything that fits.
        if limits.writes_output:
            attempt = yield from self._make_uncut_attempt()
            if attempt or not is_output_too_high:
                return attempt
        self._targets = self._targets.lower_output(half_output, "above half the window")
        return (yield from self._make_uncut_attempt())

    def _make_uncut_attempt(self) -> Flow[_FitAttempt | None]:
        hidden_steps = self._options.hidden_steps
        if (hidden_steps and hidden_steps.is_reply_started) or self._is_clearly_too_large():
            return None
        if self._options.adds_content or (self._budget.inline_documents and "documents" in self._budget.sections):
            attempt = yield from self._make_attempt(is_lossless=True)
        else:
            attempt = self._apply_plan(FitPlan())
        return None if attempt.excess_tokens > 0 or self._check_section_limits(attempt) else attempt

    def _is_clearly_too_large(self) -> bool:
        """Return True if the newest turns alone exceed the budget, which spares tokenising the older ones."""
        conversation, input_budget = self._conversation, self._targets.limits.input
        if conversation.offsets[-1] <= _MAX_PLAUSIBLE_BYTES_PER_TOKEN * input_budget:
            return False
        if not self._targets.counter.is_additive or self._request.prompt.media_detail:
            return False
        limit = input_budget + input_budget // _SUM_ERROR_DIVISOR + _SUM_ERROR_TOKENS
        limit += _SUM_ERROR_TOKENS_PER_RESULT * len(conversation.result_sizes)
        return conversation.count_up_to(limit) > limit

    def _fit_with_cuts(self) -> Flow[_FitAttempt]:
        """The policies add up parts, and the whole can be slightly larger. Then they plan again for less."""
        reduction = 0
        while True:
            attempt = yield from self._make_attempt(reduction)
            if attempt.excess_tokens <= 0 or attempt.plan.is_minimal:
                return attempt
            reduction = max(2 * reduction + attempt.excess_tokens, attempt.hidden_step_tokens)

    def _make_attempt(self, reduction: int = 0, is_lossless: bool = False) -> Flow[_FitAttempt]:
        if self._planner is None:
            # Most requests fit unchanged, and never load the policies.
            from windowfit.fitting.planner import Planner

            self._planner = Planner(self._create_context())
            yield from self._planner.load_content()
        return self._apply_plan((yield from self._planner.build_plan(self._targets.limits, reduction, is_lossless)))

    def _create_context(self) -> FitContext:
        """Return the inputs of the policies. A message with documents in it is pinned, and they are emptied."""
        from windowfit.fitting.inline.discovery import find_regions
        from windowfit.fitting.sections.base import FitContext

        context = FitContext(self._request, self._budget, self._options, self._targets.counter, self._conversation)
        regions = find_regions(self._request, self._conversation, self._budget)
        if not regions:
            return context
        from windowfit.fitting.inline.regions import remove_region_texts

        request = remove_region_texts(self._request, regions)
        indexes = {region.message_index for region in regions} - {self._conversation.question_index}
        conversation = self._index_conversation(request, [index for index in indexes if index is not None])
        return replace(context, request=request, conversation=conversation, regions=regions, full_request=self._request)

    def _apply_plan(self, plan: FitPlan) -> _FitAttempt:
        request, limits, edits = self._request, self._targets.limits, plan.edits
        if limits.writes_output and limits.output != request.prompt.output_limit:
            edits.output_limit = limits.output
        if self._model_cut:
            edits.model = request.model
        fields = request.apply_edits(edits)
        prompt = request.parse_edited_prompt(fields, edits)
        size, excess_tokens = self._targets.count_excess(prompt)
        if not (self._is_tool_added and self._options.hidden_steps):
            return _FitAttempt(plan, fields, prompt, size, excess_tokens)
        extended = insert_steps(self._options.hidden_steps, request, fields, edits, self._conversation)
        if self._options.unbind_reasoning:
            extended = extended.remove_bound_reasoning() or extended
        full_size, excess_tokens = self._targets.count_excess(extended.prompt)
        return _FitAttempt(
            plan, extended.fields, extended.prompt, full_size, excess_tokens, full_size.upper - size.upper
        )

    def _check_section_limits(self, attempt: _FitAttempt) -> DoesNotFit | None:
        """Return the error for the first section that exceeds its `max`, if any does."""
        if not self._budget.sections:
            return None
        sizes = attempt.get_section_sizes()
        for name, (_, max_tokens) in resolve_section_bounds(self._budget, self._targets.limits.input).items():
            if max_tokens is not None and sizes.get(name, 0) > max_tokens:
                return build_section_error(name, sizes[name], max_tokens)
        return None

    def _build_error(self, attempt: _FitAttempt) -> DoesNotFit:
        if attempt.excess_tokens <= 0 and (error := self._check_section_limits(attempt)):
            return error
        from windowfit.fitting.inline.discovery import suggest_marker

        limits = self._targets.limits
        marker_hint = suggest_marker(self._request, self._budget)
        return build_budget_error(
            attempt.get_section_sizes(), limits.input + attempt.excess_tokens, limits, self._budget, marker_hint
        )

    def _build_result(self, attempt: _FitAttempt) -> Fitted:
        if attempt.plan.edits.messages is not None or self._request is not self._original:
            from windowfit.fitting.citations.history import update_history_citations

            attempt = replace(attempt, fields=update_history_citations(self._original, attempt.fields))
        if any(self._request_limits):
            sent = self._request.format.parse_request(attempt.fields, self._request.model)
            media_limits.check_request_limits(sent, self._request_limits, self._budget)
        limits, size, edits = self._targets.limits, attempt.size, attempt.plan.edits
        selections = attempt.plan.selections
        lore = next((selection.lore for selection in selections if selection.lore), None)
        summary = next((selection.summary for selection in selections if selection.summary), None)
        cost = limits.get_worst_cost(size.upper)
        if summary is None:
            summary = SummaryState(self._options.summary, cost=None)
        elif cost is not None:
            cost = None if summary.cost is None else cost + summary.cost
        sections, counter = attempt.get_section_sizes(), self._targets.counter
        is_history_stable = self._budget.cache or not any(selection.cut_turn for selection in selections)
        fields = self._add_cache_breakpoints(attempt)
        has_added_breakpoints = fields is not attempt.fields
        report = Report(
            api=self._request.api,
            model=limits.model,
            input_tokens=size.tokens,
            upper=size.upper,
            exact=size.exact,
            input_budget=limits.input,
            window=limits.window,
            output_reserve=limits.output,
            output_limit=limits.output if limits.writes_output else None,
            cost=cost,
            prices=limits.prices,
            billing_terms=limits.billing_terms,
            summary_tokens=summary.token_count,
            summary_cost=summary.cost,
            sections=sections,
            notes=(*size.notes, *(note for selection in selections for note in selection.notes)),
            lore=lore,
            _cuts=lambda: self._collect_cuts(attempt.plan),
            _before=partial(self._count_original_sections, self._count_definitions(attempt)),
            _expected_usage=partial(
                estimate_sent_usage,
                self._request,
                attempt.prompt,
                sections,
                counter,
                is_history_stable,
                has_added_breakpoints,
            ),
            _uncut_usage=partial(estimate_uncut_usage, self._original, counter),
        )
        is_edited = any(edit is not None for edit in (edits.messages, edits.tools, edits.output_limit, edits.model))
        is_changed = is_edited or has_added_breakpoints or self._request is not self._original
        source = None
        if self._budget.expand:
            source = ExpansionSource(
                self._model_requests[0], self._budget, self._options.documents, self._is_tool_added
            )
        return Fitted(fields, report, is_changed, lore, summary.value, source)

    def _add_cache_breakpoints(self, attempt: _FitAttempt) -> Json:
        # With several models, a router has yet to choose the provider.
        if not (self._budget.cache and self._budget.cache_breakpoints) or len(self._model_requests) > 1:
            return attempt.fields
        is_live_call = self._options.adds_cache_breakpoints
        return add_cache_breakpoints(
            self._request, attempt.plan.edits, attempt.fields, attempt.prompt, attempt.size, is_live_call
        )

    def _collect_cuts(self, plan: FitPlan) -> list[Cut]:
        targets = self._targets
        cuts = [cut for build_cuts in self._early_cuts for cut in build_cuts()]
        for selection in plan.selections:
            cuts += selection.get_cuts()
        if self._model_cut:
            cuts.append(self._model_cut)
        requested_output = self._original.prompt.output_limit or targets.requested_output
        if targets.limits.output < requested_output:
            place = "limit" if targets.limits.writes_output else "reserve"
            cuts.append(Cut("output", place, "lowered", requested_output, targets.limits.output, targets.output_reason))
        return cuts

    def _count_definitions(self, attempt: _FitAttempt) -> dict[str, int]:
        """Return the original size of the tools and the schema now, before the caller can change their objects."""
        sizes = attempt.size.sections
        if attempt.plan.edits.tools is not None:
            sizes = self._targets.counter.count_prompt(replace(self._original.prompt, messages=[])).sections
        return {name: sizes[name] for name in ("tools", "response_format") if name in sizes}

    def _count_original_sections(self, definition_sizes: dict[str, int]) -> dict[str, int]:
        sizes = self._targets.counter.count_prompt(self._original.prompt).sections | definition_sizes
        return sizes | self._planner.count_offered_tokens() if self._planner else sizes
