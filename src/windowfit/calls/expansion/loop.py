"""Runs stages 3 to 7 again for as long as the model asks for omitted text, and the call's limits allow it."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from windowfit.calls.caps import get_worst_case
from windowfit.calls.context import CallContext
from windowfit.calls.errors import CostExceeded, ReplyCut
from windowfit.calls.expansion.joined_response import JoinedResponse
from windowfit.calls.expansion.steps import StepLog
from windowfit.calls.preparation import prepare_request
from windowfit.calls.quota_limiter import QuotaAmount
from windowfit.calls.reply_loop import write_response
from windowfit.calls.response_aliases import save_joined_alias, save_unanswered_calls
from windowfit.calls.response_writer import CallFlow
from windowfit.calls.retry import Delivery, send_with_retries
from windowfit.calls.values import PreparedRequest
from windowfit.errors import DoesNotFit
from windowfit.fitting.expansion.expander import Expander
from windowfit.fitting.expansion.tool import ExpansionSource
from windowfit.flow import Computation, Flow
from windowfit.formats.hidden_calls import ModelOutput
from windowfit.formats.hidden_steps import HiddenStep, HiddenSteps
from windowfit.formats.json_fields import Json

_LAST_ROUND_NOTE = "\n\n[No further omitted text can be read for this reply. Go on with what you have.]"
_BUDGET_EXHAUSTED_RESULT = "The text does not fit in the budget. Go on without it."
_MIN_KEPT_SHARE = 0.5
"""Text that an earlier reply fetched may not reduce the newest tool result to less than this share."""


class ExpansionLoop:
    """Call `prepare_first_round`, send its result, and pass the delivery to `write_response`."""

    def __init__(self, context: CallContext, source: ExpansionSource) -> None:
        self._context = context
        self._source = source
        self._log = StepLog(source.request.api)
        self._round_count = 1
        """The accepted rounds, including the one that is being prepared or read."""

    def prepare_first_round(self, prepared: PreparedRequest) -> Flow[PreparedRequest]:
        """Return `prepared` with the steps of earlier replies, or without the tool if no round could follow."""
        context = self._context
        if not (yield from self._can_send_next_round(prepared)):
            context.recorder.add_note("The model cannot expand cuts, because the limits allow only one round.")
            return (yield from self._refit_request(prepared, None, can_expand=False))
        if stored_steps := (yield from prepared.fit_input.conversation.load_expansions()):
            expander = Expander(self._source, prepared.fitted.report)
            try:
                yield from context.run_computation(partial(self._log.restore_steps, stored_steps, expander))
            except AttributeError, LookupError, TypeError, ValueError:
                context.recorder.add_warning("The saved expansions are damaged, so they are not sent again.")
                self._log = StepLog(self._source.request.api)
            return (yield from self._add_earlier_steps(prepared, self._log.list_steps(expander)))
        return prepared

    def write_response(self, delivery: Delivery) -> CallFlow[None]:
        """Write the reply that starts with `delivery`. Raise `ReplyCut` if it cannot be completed."""
        context = self._context
        response = JoinedResponse(context, delivery.prepared.fit_input.request)
        texts = []
        client_id = None
        while True:
            earlier_round_count = context.ledger.round_count
            output = yield from response.relay_response(write_response(self._context, delivery, self._round_count))
            self._round_count += context.ledger.round_count - earlier_round_count
            texts.append(response.reply.text)
            client_id = (response.is_stream and client_id) or response.reply.response_id
            if output is None:
                break
            expander = Expander(self._source, delivery.prepared.fitted.report)
            if response.has_client_call:  # The client's results come first. The next request then has this step.
                yield from self._answer_calls(delivery.prepared, output, expander)
                yield from save_unanswered_calls(context, client_id, output.calls)
                break
            if _is_last_round(delivery.prepared) or self._round_count >= context.budget.max_rounds:
                return (yield from self._fail_reply(response, texts, "the model asked for omitted text past the limit"))
            yield from self._answer_calls(delivery.prepared, output, expander)
            self._start_next_round(response, expander)
            try:
                prepared = yield from self._prepare_next_round(delivery.prepared, output, expander)
                delivery = yield from send_with_retries(self._context, prepared, is_first_request=False)
            except DoesNotFit, CostExceeded:
                return (yield from self._fail_reply(response, texts, "the limits leave too little for another round"))
        yield from save_joined_alias(context, client_id, response.reply.response_id)
        return (yield from response.write_end())

    def _add_earlier_steps(self, prepared: PreparedRequest, steps: list[HiddenStep]) -> Flow[PreparedRequest]:
        """Return `prepared` with as many of the newest `steps` as leave enough of the newest messages."""
        while steps:
            with suppress(DoesNotFit):
                extended = yield from self._refit_request(prepared, HiddenSteps(steps))
                if not _is_newest_step_displaced(prepared, extended):
                    return extended
            steps = steps[(len(steps) + 1) // 2 :]
        return prepared

    def _answer_calls(self, prepared: PreparedRequest, output: ModelOutput, expander: Expander) -> Flow[None]:
        context = self._context
        context.recorder.add_expansions(len(output.calls))
        yield Computation(partial(self._log.answer_calls, output, expander))
        yield from prepared.fit_input.conversation.save_expansions(self._log.to_json())

    def _start_next_round(self, response: JoinedResponse, expander: Expander) -> None:
        context = self._context
        self._round_count += 1
        context.recorder.restart_reply()
        if isinstance(stream_cap := context.budget.stream_cap, int):
            remaining_tokens = max(stream_cap - expander.counter.count_estimate(response.reply.text), 1)
            self._context = replace(context, budget=replace(context.budget, stream_cap=remaining_tokens))

    def _prepare_next_round(
        self, previous: PreparedRequest, output: ModelOutput, expander: Expander
    ) -> Flow[PreparedRequest]:
        """Fit the request with all steps, or else with those of this reply, without their results, or with none."""
        previous = _allow_reasoning_drop(previous, output)
        steps = HiddenSteps(self._log.list_steps(expander))
        with suppress(DoesNotFit):
            return (yield from self._refit_with_steps(previous, steps))
        steps = steps.remove_earlier_steps()
        with suppress(DoesNotFit):
            return (yield from self._refit_with_steps(previous, steps))
        self._context.recorder.add_note("The text that the model asked for did not fit in the budget.")
        with suppress(DoesNotFit):
            return (yield from self._refit_request(previous, steps.end_without_results(_BUDGET_EXHAUSTED_RESULT)))
        return (yield from self._refit_request(previous, None, can_expand=False))

    def _refit_with_steps(self, previous: PreparedRequest, steps: HiddenSteps) -> Flow[PreparedRequest]:
        """If no round could follow the result, the model must answer in it."""
        prepared = yield from self._refit_request(previous, steps)
        if (yield from self._can_send_next_round(prepared)):
            return prepared
        self._context.recorder.add_note("The model had to answer, because the limits allow no further expansion.")
        return (yield from self._refit_request(prepared, steps.end_with_note(_LAST_ROUND_NOTE)))

    def _refit_request(
        self, prepared: PreparedRequest, steps: HiddenSteps | None, can_expand: bool = True
    ) -> Flow[PreparedRequest]:
        options = replace(prepared.fit_input.options, hidden_steps=steps, can_expand=can_expand)
        return prepare_request(self._context, replace(prepared.fit_input, options=options), prepared.constraints)

    def _can_send_next_round(self, prepared: PreparedRequest) -> Flow[bool]:
        """Return whether the limits cover the input of `prepared`, and then the worst case with one more page."""
        context = self._context
        if self._round_count >= context.budget.max_rounds:
            return False
        remaining_cost = context.ledger.remaining_cost
        limiter = context.ledger.quota_limiter
        if remaining_cost is None and limiter is None:
            return True
        report = prepared.fitted.report
        worst_case = yield from context.run_computation(partial(get_worst_case, context, prepared))
        page_tokens = min(Expander(self._source, report).page_tokens, report.input_budget - report.upper)
        added_tokens = worst_case.input_tokens + page_tokens
        cost = worst_case.cost + (report.prices.cost(added_tokens, 0) if report.prices else 0)
        if remaining_cost is not None and cost > remaining_cost:
            return False
        amount = QuotaAmount(worst_case.input_tokens + added_tokens + (worst_case.output_tokens or 0), cost)
        return limiter is None or (yield from limiter.can_reserve_amount(report.model, report.prices, amount))

    def _fail_reply(self, response: JoinedResponse, texts: list[str], cause: str) -> CallFlow[None]:
        """End a partial text as `length`, as `on_length` does. Raise `ReplyCut` if there is no usable text."""
        message = f"The reply was cut off: {cause}. Raise max_rounds, max_cost or the input budget."
        self._context.recorder.add_note(message)
        text = "".join(texts)
        is_usable = text.strip() and not self._source.request.requires_complete_response()
        if self._context.budget.length_policy == "raise" or not is_usable:
            raise ReplyCut(message, text)
        return response.write_truncated_end()


def _is_newest_step_displaced(original: PreparedRequest, extended: PreparedRequest) -> bool:
    """Return whether `extended` has much less of the newest message than `original`."""
    index = len(original.fit_input.request.prompt.messages) - 1
    original_cuts, cuts = (
        [cut for cut in prepared.fitted.report.cuts if index in cut.messages] for prepared in (original, extended)
    )
    original_tokens = sum(cut.after for cut in original_cuts) or sum(cut.before for cut in cuts)
    return bool(cuts) and sum(cut.after for cut in cuts) < _MIN_KEPT_SHARE * original_tokens


def _is_last_round(prepared: PreparedRequest) -> bool:
    options = prepared.fit_input.options
    return not options.can_expand or bool(options.hidden_steps and options.hidden_steps.is_last_round)


def _allow_reasoning_drop(prepared: PreparedRequest, output: ModelOutput) -> PreparedRequest:
    """Return `prepared` with the provider asked to drop the reasoning in `output` if an edit invalidates it."""
    request = prepared.fit_input.request
    fields: Json = request.fields | {request.format.messages_key: list(output.messages)}
    if not request.format.parse_request(fields, request.model).can_provider_drop_reasoning():
        return prepared
    return replace(prepared, constraints=replace(prepared.constraints, can_provider_drop_reasoning=True))
