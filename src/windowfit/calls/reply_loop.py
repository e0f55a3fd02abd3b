"""Runs stages 4 to 7 until the client's reply is complete, by carrying out each step that `length_policy` chooses."""

from dataclasses import replace

from windowfit.calls.context import CallContext
from windowfit.calls.continuation import is_prefill_supported_by_server, prepare_continuation
from windowfit.calls.errors import CostExceeded, QuotaExceeded, ReplyCut, UpstreamError
from windowfit.calls.http import build_response_head
from windowfit.calls.length_policy import (
    ReplyProgress,
    choose_next_step,
    get_effective_output_limit,
    is_structured_reply,
    needs_higher_limit,
    resolve_length_policy,
)
from windowfit.calls.overlap import OverlapRemover, is_repetition
from windowfit.calls.preparation import prepare_request
from windowfit.calls.response_aliases import save_response_alias
from windowfit.calls.response_writer import (
    BufferedResponseWriter,
    CallFlow,
    ResponseWriter,
    StreamHead,
    StreamingResponseWriter,
    Withheld,
    require_well_formed,
)
from windowfit.calls.retry import Delivery, send_with_retries
from windowfit.calls.round import Round, send_round
from windowfit.calls.values import Continue, Fail, Retry, RoundResult
from windowfit.errors import DoesNotFit
from windowfit.flow import Flow, run_in_thread


def write_response(context: CallContext, delivery: Delivery, round_count: int = 1) -> CallFlow[None]:
    """Write the response that starts with the round of `delivery`. `round_count` includes that round.

    Raise `ReplyCut` if it is cut off, and either `on_length` is `"raise"` or the partial reply is unusable.
    """
    result = delivery.round.get_result()
    policy = resolve_length_policy(context, delivery.prepared)
    can_be_capped = result.is_stream and context.budget.stream_cap
    if result.error_body is not None or (policy == "pass" and not can_be_capped):
        return _forward_round(delivery.round)
    return _ReplyLoop(context, delivery, round_count).write_reply()


def _forward_round(sent_round: Round) -> CallFlow[None]:
    """Forward the response byte for byte."""
    if not sent_round.framing:
        yield build_response_head(sent_round.response, sent_round.body)
        return
    head = build_response_head(sent_round.response, None)
    yield StreamHead(head.status, head.headers, None, sent_round.framing)
    while chunk := (yield from sent_round.read_chunk()):
        yield chunk


def _create_writer(context: CallContext, delivery: Delivery) -> ResponseWriter:
    request = delivery.prepared.fit_input.request
    first_round = delivery.round
    model = first_round.reply.model or delivery.prepared.fitted.report.model
    encoder = request.format.create_response_encoder(request.fields, model)
    head = build_response_head(first_round.response, None)
    if first_round.framing:
        return StreamingResponseWriter(context, encoder, head, first_round.framing)
    return BufferedResponseWriter(context, encoder, head)


class _ReplyLoop:
    """Until the reply is committed, a round can replace the one before it. After that, rounds append their text."""

    def __init__(self, context: CallContext, delivery: Delivery, round_count: int) -> None:
        request = delivery.prepared.fit_input.request
        self._context = context
        self._policy = resolve_length_policy(context, delivery.prepared)
        self._writer = _create_writer(context, delivery)
        self._prepared = delivery.prepared
        self._round = delivery.round
        self._progress = ReplyProgress(
            policy=self._policy, has_client_limit=request.prompt.output_limit is not None, round_count=round_count
        )
        self._requires_complete_response = request.requires_complete_response()
        self._is_prefilled = request.supports_prefill()
        self._is_committed = False
        self._client_response_id: str | None = None
        """The id of the round that started the committed reply."""

    def write_reply(self) -> CallFlow[None]:
        result = yield from self._relay_round()
        while True:
            step = choose_next_step(self._context, self._prepared, result, self._progress)
            if not isinstance(step, Retry | Continue):
                break
            if failure := (yield from self._send_next_round(step, result)):
                step = failure
                break
            if self._is_committed:
                result = yield from self._append_round(is_repeating_tool_call=result.reply.has_tool_call)
            else:
                result = yield from self._relay_round()
        if result.is_stream:
            yield from save_response_alias(self._context, self._client_response_id, result.reply.response_id)
        yield from self._fail_reply(step, result) if isinstance(step, Fail) else self._finish_reply(result)

    def _relay_round(self) -> CallFlow[RoundResult]:
        """Relay a round that starts the reply, and commit its text if it is cut and no round can replace it."""
        yield from self._writer.relay_round(self._round, self._get_withheld_frames())
        result = self._round.get_result()
        if self._must_commit(result):
            self._is_committed = True
            self._client_response_id = result.reply.response_id
            self._progress = replace(self._progress, text=result.reply.text)
            # llama.cpp repeats the prefill, which would count toward `stream_cap`.
            if is_prefill_supported_by_server(self._round) and not self._context.budget.stream_cap:
                self._is_prefilled = True
            yield from self._writer.commit_text(self._round)
        return result

    def _get_withheld_frames(self) -> Withheld:
        if self._policy == "pass":
            return "nothing"
        if self._policy == "auto":
            return "closing"
        if self._policy != "raise" and self._requires_complete_response:
            return "all"
        return "end"

    def _must_commit(self, result: RoundResult) -> bool:
        if result.stop_reason != "length":
            return False
        if self._policy == "pass":
            return result.is_capped  # The provider's own end of the stream never arrives.
        if self._policy == "auto":
            return result.is_capped and not is_structured_reply(self._prepared, result)
        if self._policy == "raise":
            return True
        return self._writer.has_sent_content or not needs_higher_limit(self._prepared, result)

    def _append_round(self, is_repeating_tool_call: bool) -> CallFlow[RoundResult]:
        """Write the round's text without its overlap. Raise `UpstreamError` if the round ends prematurely."""
        previous_text = self._progress.text
        remover = OverlapRemover(previous_text, self._is_prefilled)
        new_texts = []
        while frames := (yield from self._round.read_frames()):
            new_texts.append(remover.feed_text("".join([parsed.delta.text for parsed in frames])))
            yield from self._writer.write_text(new_texts[-1])
            if remover.is_repeating and not is_repeating_tool_call:
                yield from self._round.close()
        new_texts.append(remover.flush_buffer())
        yield from self._writer.write_text(new_texts[-1])

        new_text = "".join(new_texts)
        result = self._round.get_result()
        if remover.is_repeating and not result.reply.has_tool_call:
            is_repeating = True
        elif result.reply.error or result.stop_reason is None:
            head = build_response_head(self._round.response, b"")
            raise UpstreamError("The provider ended the continuation without completing it.", head)
        else:
            can_continue = result.stop_reason == "length" and not needs_higher_limit(self._prepared, result)
            is_repeating = can_continue and is_repetition(previous_text, new_text)
        self._progress = replace(self._progress, text=previous_text + new_text, is_repeating=is_repeating)
        return result

    def _send_next_round(self, step: Retry | Continue, result: RoundResult) -> Flow[Fail | None]:
        """Make the round that `step` asks for the current one. Return a `Fail` if it is not sent or not accepted."""
        try:
            if isinstance(step, Retry):
                outcome = yield from self._send_retry(step, result)
            else:
                outcome = yield from self._send_continuation(step, result)
        except QuotaExceeded:
            return Fail("a quota refused another round")
        except (DoesNotFit, CostExceeded) as error:
            is_cost_limit = isinstance(error, CostExceeded) or error.setting == "max_cost"
            return Fail(f"{'max_cost' if is_cost_limit else 'the budget'} leaves too little for another round")
        if isinstance(outcome, Fail):
            return outcome
        next_result = outcome.round.get_result()
        if next_result.error_body is not None:
            self._context.recorder.set_reply_round(self._round)
            # The provider's message may quote the prompt, which a record must not hold.
            return Fail(f"the provider answered the next round with {next_result.status}")
        self._prepared = outcome.prepared
        self._round = outcome.round
        self._progress = replace(self._progress, round_count=self._progress.round_count + 1)
        return None

    def _send_retry(self, step: Retry, result: RoundResult) -> Flow[Delivery | Fail]:
        prepared = yield from prepare_request(self._context, self._prepared.fit_input, step.constraints)
        if (prepared.fitted.report.output_limit or 0) <= get_effective_output_limit(result):
            return Fail("the budget leaves no more room for output")
        self._context.recorder.add_retry()
        return (yield from send_with_retries(self._context, prepared, is_first_request=False))

    def _send_continuation(self, step: Continue, result: RoundResult) -> Flow[Delivery]:
        text = self._progress.text
        task = replace(self._prepared, constraints=step.constraints)
        continuation = yield from run_in_thread(
            prepare_continuation(self._context, task, result, text, self._is_prefilled)
        )
        next_round = yield from send_round(self._context, continuation.request, previous_text=text)
        return Delivery(continuation.task, next_round)

    def _finish_reply(self, result: RoundResult) -> CallFlow[None]:
        if not self._is_committed:
            return self._writer.forward_remainder(self._round, has_other_rounds=self._progress.round_count > 1)
        if result.stop_reason == "length":
            return self._writer.write_end("length", response_id=result.reply.response_id)
        with require_well_formed():
            tool_calls = result.reply.get_tool_calls()
        return self._writer.write_end(
            result.stop_reason or "other", result.reply.raw_stop_reason, tool_calls, result.reply.response_id
        )

    def _fail_reply(self, failure: Fail, result: RoundResult) -> CallFlow[None]:
        """End a partial text as `length`. Raise `ReplyCut` for a partial value or tool call, or for no text at all."""
        message = f"The reply was cut off, and {failure.cause}."
        self._context.recorder.add_note(message)
        text = self._progress.text
        is_usable = text.strip() and not self._requires_complete_response and not result.reply.has_tool_call
        if self._policy == "raise" or not is_usable:
            raise ReplyCut(message, text or result.reply.text)
        return self._writer.write_end("length", response_id=result.reply.response_id)
