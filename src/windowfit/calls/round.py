"""Stage 5: one request to the upstream, and its response as it arrives."""

from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, NamedTuple

from windowfit.calls.billed_usage import observe_billed_input
from windowfit.calls.caps import WorstCase, get_worst_case, has_spending_cap
from windowfit.calls.charges import compute_charge, get_billed_prices
from windowfit.calls.context import CallContext
from windowfit.calls.cost_ledger import Charge, Reservation
from windowfit.calls.errors import IncompleteResponse
from windowfit.calls.http import (
    JSON_CONTENT_TYPE,
    HttpRequest,
    HttpResponse,
    get_content_type,
)
from windowfit.calls.outgoing_request import build_outgoing_request
from windowfit.calls.quota_limiter import QuotaAmount
from windowfit.calls.savings import BilledRound
from windowfit.calls.stream_limiter import create_stream_limiter
from windowfit.calls.upstream_client import is_connect_error
from windowfit.calls.values import PreparedRequest, RoundResult
from windowfit.counting import get_token_counter
from windowfit.fitting.report import Report
from windowfit.flow import Flow
from windowfit.formats.base import WireFormat
from windowfit.formats.framing import Frame, Framing
from windowfit.formats.json_fields import Json, encode_json, parse_json_object
from windowfit.formats.overflow import Overflow, parse_overflow
from windowfit.formats.response import CLOSING_DELTA, IDLE_DELTA, Delta, Usage
from windowfit.messages import StopReason

if TYPE_CHECKING:
    from windowfit.calls.citations import CitationRewriter


class ParsedFrame(NamedTuple):
    frame: Frame
    delta: Delta
    has_tool_call: bool
    """Whether a tool call has started in this frame or an earlier one."""


class Round:
    """Sends one request, parses its response, and settles its cost exactly once.

    `previous_text` is the output of earlier rounds, which counts toward `stream_cap`. `on_input_billed` takes the input
    tokens that the provider reported, and returns whether the server truncated the prompt. `worst_case` is what
    the round reserves, and defaults to the figures of `report`. With `hides_usage_event`, the stream's usage event is
    parsed but is not part of the output.
    """

    response: HttpResponse
    """Set by `send_request`."""

    def __init__(
        self,
        context: CallContext,
        wire_format: WireFormat,
        report: Report,
        *,
        stream_cap: int | str | None = None,
        previous_text: str = "",
        hides_usage_event: bool = False,
        on_input_billed: Callable[[int], bool] | None = None,
        worst_case: WorstCase | None = None,
        citation_rewriter: CitationRewriter | None = None,
    ) -> None:
        self.reply = wire_format.create_response_parser(report.output_limit)
        self.framing: Framing | None = None
        """None unless the response is a stream."""
        self.body = b""
        self.body_fields: Json = {}
        """The body of a response that is not a stream, as bytes and parsed."""
        self.billed_usage: Usage | None = None
        """None until the cost is settled, and if the provider rejected the request."""
        self._context = context
        self._format = wire_format
        self._report = report
        self._worst_case = worst_case or WorstCase.from_report(report)
        tokenizer = context.get_configured_budget(report.model).tokenizer
        self._counter = get_token_counter(report.model, wire_format.name, tokenizer)
        self._limiter = create_stream_limiter(stream_cap, report.output_limit, self._counter, previous_text)
        self._on_input_billed = on_input_billed
        self._hides_usage_event = hides_usage_event
        self._citation_rewriter = citation_rewriter
        self._edits_frames = hides_usage_event or citation_rewriter is not None
        self._request_body = b""
        self._reservation: Reservation | None = None
        self._unconfirmed_amount: QuotaAmount | None = None
        self._overflow: Overflow | None = None
        # The same unread output in two forms. Reading either one empties both.
        self._unread_chunks: list[bytes] = []
        self._unread_frames: list[ParsedFrame] = []
        self._is_accepted = False
        self._is_capped = False
        self._is_input_truncated = False
        self._has_ended = False
        self._has_terminator = False
        self._is_stream_incomplete = False

    @property
    def stop_reason(self) -> StopReason | None:
        return "length" if self._is_capped else self.reply.stop_reason

    @property
    def billed_round(self) -> BilledRound | None:
        prices = get_billed_prices(self._report.prices, self._report.billing_terms, self.reply)
        if self.billed_usage is None or prices is None:
            return None
        return BilledRound(
            self.billed_usage, prices, self._context.get_calibration(self._report.model).has_prompt_cache
        )

    @property
    def is_stream(self) -> bool:
        return self.framing is not None

    @property
    def has_overflow(self) -> bool:
        return self._overflow is not None

    @property
    def has_error(self) -> bool:
        return bool(self.reply.error)

    def get_result(self) -> RoundResult:
        """Return the round's current state. Call this after `send_request`."""
        return RoundResult(
            report=self._report,
            counter=self._counter,
            request_body=self._request_body,
            status=self.response.status,
            reply=self.reply,
            stop_reason=self.stop_reason,
            is_stream=self.is_stream,
            is_capped=self._is_capped,
            is_input_truncated=self._is_input_truncated,
            error_body=self._get_error_body(),
            overflow=self._overflow,
        )

    def send_request(self, request: HttpRequest, is_stream_requested: bool) -> Flow[None]:
        """Send `request`. Read the whole response, or a stream until it shows whether the request was accepted.

        Raise `CostExceeded`, and send nothing, if the request could exceed what remains of `max_cost` or a quota.
        """
        context = self._context
        self._request_body = request.body
        self._reservation = context.ledger.reserve_cost(self._worst_case.cost, on_abort=self._settle_cost)
        if context.ledger.quota_limiter:
            worst_amount = self._worst_case.to_quota_amount()
            yield from context.ledger.reserve_quotas(self._reservation, worst_amount, self._report)
            # A provider stops a stream when its client disconnects, but it completes and bills any other request.
            self._unconfirmed_amount = self._get_input_amount() if is_stream_requested else worst_amount
        try:
            self.response = yield from context.upstream.send_request(request)
        except Exception as error:
            if is_connect_error(error):
                self._unconfirmed_amount = None
            raise
        is_success = 200 <= self.response.status < 300
        if not is_success:
            self._unconfirmed_amount = None
        else:
            self.framing = self._format.detect_stream_framing(get_content_type(self.response), is_stream_requested)
        if self.framing:
            while not self._has_ended and all(parsed.delta.phase == "opening" for parsed in self._unread_frames):
                yield from self._receive_chunk(self.framing)
        else:
            yield from self._receive_body(is_success)

        if self.framing or self.body_fields:
            self._unconfirmed_amount = None
        reply = self.reply
        has_only_error = reply.error and not (reply.text_chunks or reply.other_chunks or reply.usage)
        self._is_accepted = is_success and not has_only_error
        if (error_body := self._get_error_body()) is not None:
            self._overflow = parse_overflow(self.response.status, error_body)
        if self._overflow:
            context.recorder.add_overflow()
        if self._has_ended:
            self._settle_cost()
        if is_success and not (self.framing or self.body_fields):
            check_json_complete(self.response, self.body)

    def read_chunk(self) -> Flow[bytes]:
        """Return the next bytes of a stream unchanged, or `b""` at its end."""
        yield from self._wait_for_output(self._unread_chunks)
        chunk = b"".join(self._unread_chunks)
        self._discard_unread_output()
        return chunk

    def read_frames(self) -> Flow[list[ParsedFrame]]:
        """Return the next frames, up to `stream_cap`, or an empty list at the end. A complete body is one frame."""
        yield from self._wait_for_output(self._unread_frames)
        frames = self._unread_frames
        self._discard_unread_output()
        return frames

    def close(self) -> Flow[None]:
        """Abort the upstream request if it is still running, and settle its cost."""
        self._has_ended = True
        yield from self._context.upstream.close_response(self.response)
        self._settle_cost()

    def _get_input_amount(self) -> QuotaAmount:
        input_tokens = self._worst_case.input_tokens
        prices = self._report.prices
        return QuotaAmount(input_tokens, prices.cost(input_tokens, 0) if prices else None)

    def _get_error_body(self) -> bytes | None:
        if self._is_accepted:
            return None
        return encode_json(self.reply.error) if self.framing else self.body

    def _discard_unread_output(self) -> None:
        self._unread_chunks = []
        self._unread_frames = []

    def _wait_for_output(self, unread_output: list[bytes] | list[ParsedFrame]) -> Flow[None]:
        while self.framing and not unread_output and not self._has_ended:
            yield from self._receive_chunk(self.framing)
        if self._has_ended:
            self._settle_cost()
        if self._is_stream_incomplete and not unread_output:
            raise IncompleteResponse

    def _receive_body(self, is_success: bool) -> Flow[None]:
        self.body = yield from self._context.upstream.read_body(self.response)
        self._has_ended = True
        if is_success and (fields := parse_json_object(self.body)):
            self.body_fields = fields
            delta = self.reply.parse_body(fields)
            if self._citation_rewriter:
                self.body_fields = (yield from self._citation_rewriter.rewrite_fields(fields)) or fields
                self.body = self.body if self.body_fields is fields else encode_json(self.body_fields)
            self._unread_frames.append(ParsedFrame(Frame(self.body), delta, self.reply.has_tool_call))

    def _receive_chunk(self, framing: Framing) -> Flow[None]:
        reply = self.reply
        chunk = yield self.response.read
        if chunk and not self._edits_frames:
            self._unread_chunks.append(chunk)
        frames = framing.feed(chunk) if chunk else framing.flush()
        if self._citation_rewriter:
            frames = yield from self._citation_rewriter.rewrite_frames(frames, framing)
        for frame in frames:
            if frame.event:
                delta = reply.parse_event(frame.event)
            elif frame.is_last:
                delta = CLOSING_DELTA
                self._has_terminator = self._has_terminator or bool(chunk)  # `flush` also marks a partial frame.
            else:
                delta = IDLE_DELTA
            if self._edits_frames:
                if self._hides_usage_event and frame.event and self._format.is_usage_event(frame.event):
                    continue
                self._unread_chunks.append(frame.raw)
            if self._limiter and (output := delta.other_output + delta.text):
                allowed_length = self._limiter.consume_text(output)
                if allowed_length < len(output):
                    self._end_at_cap(delta, output[len(delta.other_output) : allowed_length])
                    break
            self._unread_frames.append(ParsedFrame(frame, delta, reply.has_tool_call))
        if reply.text_chunks or reply.other_chunks:
            self._context.recorder.mark_first_token()
        if not chunk:
            self._is_stream_incomplete = not (self.stop_reason or reply.error or self._has_terminator)
        if self._is_capped or not chunk:
            self._has_ended = True
            yield from self._context.upstream.close_response(self.response)

    def _end_at_cap(self, last_delta: Delta, allowed_text: str) -> None:
        """Replace `last_delta`, which exceeds the cap, with a frame that has `allowed_text` and no bytes."""
        truncated_delta = Delta("closing", allowed_text)
        self.reply.replace_last_delta(last_delta, truncated_delta)
        self._unread_frames.append(ParsedFrame(Frame(b""), truncated_delta, self.reply.has_tool_call))
        self._is_capped = True

    def _settle_cost(self) -> None:
        reservation = self._reservation
        if reservation is None:
            return
        self._reservation = None
        context = self._context
        if not self._is_accepted:
            context.ledger.settle_cost(reservation, None, self._unconfirmed_amount)
            return
        reply = self.reply
        has_usage = reply.usage is not None
        is_usage_final = has_usage and reply.stop_reason is not None and not self._is_capped
        charge = self._compute_charge(is_usage_final)
        self.billed_usage = charge.usage
        if charge.usage.has_cache_tokens:
            context.get_calibration(self._report.model).has_prompt_cache = True
        context.ledger.settle_cost(reservation, charge, self._unconfirmed_amount)
        context.recorder.add_charge(charge, is_input_reported=has_usage, is_output_reported=is_usage_final)
        if reply.usage and self._on_input_billed and not reply.is_input_edited:
            self._is_input_truncated = self._on_input_billed(reply.usage.input_tokens)
        if isinstance(reply.model, str):
            context.recorder.set_served_model(reply.model)

    def _compute_charge(self, is_usage_final: bool) -> Charge:
        """Return the usage and cost. Estimates fill in what the provider did not report."""
        reply = self.reply
        usage = reply.usage or Usage(input_tokens=self._report.input_tokens)
        if not is_usage_final:
            output_tokens = sum(map(self._counter.count_estimate, (reply.text, "".join(reply.other_chunks))))
            usage += Usage(output_tokens=max(output_tokens - usage.output_tokens, 0))
        return compute_charge(self._report.prices, self._report.billing_terms, reply, usage)


def check_json_complete(response: HttpResponse, body: bytes) -> None:
    """Raise `IncompleteResponse` if `body` starts a JSON object that does not parse, or is JSON that is missing.

    HTTP clients report no error for a truncated gzip stream, or for a body that the end of the connection delimits.
    """
    is_missing = not body and response.status == HTTPStatus.OK and JSON_CONTENT_TYPE in get_content_type(response)
    if is_missing or (body.lstrip().startswith(b"{") and parse_json_object(body) is None):
        raise IncompleteResponse


def _compute_worst_case(context: CallContext, prepared: PreparedRequest) -> Flow[WorstCase]:
    """Return `get_worst_case`. It reads the whole request only under a spending cap, so only then needs a thread."""
    if has_spending_cap(context.options):
        return (yield from context.run_computation(partial(get_worst_case, context, prepared)))
    return get_worst_case(context, prepared)


def send_round(
    context: CallContext, prepared: PreparedRequest, *, is_first_request: bool = False, previous_text: str | None = None
) -> Flow[Round]:
    """Send one round of the client's reply, and return it once the provider has accepted or rejected it.

    `previous_text` is the reply so far if `prepared` is a continuation. Its billed usage calibrates nothing, since the
    request is not the client's.
    """
    outgoing = build_outgoing_request(context, prepared, is_first_request)  # JSON encoding holds the GIL in any thread.
    citation_rewriter = None
    if prepared.fitted.changed and prepared.fit_input.client_request.prompt.is_citing_enabled:
        from windowfit.calls.citations import create_citation_rewriter

        citation_rewriter = yield from create_citation_rewriter(context, prepared)
    reply_round = Round(
        context,
        prepared.fit_input.request.format,
        prepared.fitted.report,
        stream_cap=context.budget.stream_cap,
        previous_text=previous_text or "",
        citation_rewriter=citation_rewriter,
        hides_usage_event=outgoing.has_added_usage,
        on_input_billed=partial(observe_billed_input, context, prepared) if previous_text is None else None,
        worst_case=(yield from _compute_worst_case(context, prepared)),
    )
    context.recorder.set_reply_round(reply_round)
    yield from reply_round.send_request(outgoing.http_request, context.is_streaming)
    return reply_round
