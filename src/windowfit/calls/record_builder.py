"""Stage 8: builds the `Record` of a call from the events that the other stages report. No other module writes one."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from threading import Lock
from time import perf_counter
from typing import Protocol

from windowfit.calls.cost_ledger import Charge, CostLedger
from windowfit.calls.errors import CostExceeded, ReplyCut, UpstreamError
from windowfit.calls.http import Header
from windowfit.calls.record import Outcome, Record
from windowfit.calls.savings import BilledRound, compute_expected_cost, compute_uncut_cost
from windowfit.errors import DoesNotFit, WindowfitError
from windowfit.fitting.report import Fitted
from windowfit.messages import StopReason

logger = logging.getLogger("windowfit")


class RoundStatus(Protocol):
    """The current state of a round. It is read when the call closes, which may be before the round ends."""

    @property
    def stop_reason(self) -> StopReason | None: ...

    @property
    def is_stream(self) -> bool: ...

    @property
    def has_overflow(self) -> bool: ...

    @property
    def has_error(self) -> bool: ...

    @property
    def billed_round(self) -> BilledRound | None: ...


class RecordBuilder:
    """Collects events as they happen, since a call can fail or be cancelled at any step."""

    def __init__(self, api: str) -> None:
        self.fitted: Fitted | None = None
        """The client's request, as it was last fitted."""
        self._record = Record(api=api, rounds=0)
        self._reply_round: RoundStatus | None = None
        self._reply_rounds: list[RoundStatus] = []
        self._step_down_settings = ""
        self._start_time = perf_counter()
        self._lock = Lock()  # Stages run rounds in several threads.

    @property
    def call_id(self) -> str:
        return self._record.id

    def set_caller(self, tenant: str, tags: Mapping[str, str]) -> None:
        self._record.tenant = tenant
        self._record.tags = tags

    def set_request(self, model: str | None, is_streaming: bool) -> None:
        self._record.model = model or ""
        self._record.streamed = is_streaming

    def mark_unfitted(self, reason: str) -> None:
        """Record that the request is forwarded unchanged, as a single round that the ledger does not see."""
        self._record.fitted = False
        self.add_warning(f"The request was sent without being fitted: {reason}.")

    def mark_shadow(self, cost: Decimal | None) -> None:
        """Record that the original request was forwarded outside the ledger, and was billed at `cost`."""
        self._record.shadow = True
        self._record.cost = cost

    def set_fitted(self, fitted: Fitted) -> None:
        self.fitted = fitted
        record = self._record
        report = fitted.report
        record.model = report.model or ""
        record.estimated_input = report.input_tokens
        record.sections = report.sections
        record.cuts = report.cuts
        record.window = report.window
        record.input_budget = report.input_budget
        record.output_reserve = report.output_reserve
        record.output_limit = report.output_limit
        if report.prices:
            record.currency = report.prices.currency
        for note in report.notes:
            self.add_note(note)

    def mark_step_down(self, setting_names: Sequence[str]) -> None:
        """Record that a quota changed these settings of the call."""
        self._step_down_settings = ", ".join(setting_names)
        self.add_note(f"A quota stepped this call down: {self._step_down_settings}.")

    def set_reply_round(self, reply_round: RoundStatus) -> None:
        """Set the latest round of the client's reply, which determines the outcome."""
        self._reply_round = reply_round
        self._reply_rounds.append(reply_round)

    def set_status(self, status: int) -> None:
        self._record.status = status

    def set_stop_reason(self, stop: StopReason) -> None:
        """Set the stop reason of a reply that windowfit assembled. It outranks that of the last round."""
        self._record.stop = stop

    def set_served_model(self, model: str) -> None:
        self._record.served_model = model

    def set_silently_cut(self, is_silently_cut: bool) -> None:
        self._record.silently_cut = is_silently_cut

    def mark_first_token(self) -> None:
        """Record the time to the first token, unless it is already recorded."""
        if self._record.first_token is None:
            self._record.first_token = perf_counter() - self._start_time

    def add_retry(self) -> None:
        self._record.retries += 1

    def add_expansions(self, count: int) -> None:
        self._record.expansions += count

    def restart_reply(self) -> None:
        """Record that the rounds so far only asked for omitted text, which an uncut call would not have needed."""
        self._record.stop = None
        self._reply_rounds = []

    def add_overflow(self) -> None:
        with self._lock:
            self._record.overflows += 1

    def add_charge(self, charge: Charge, *, is_input_reported: bool, is_output_reported: bool) -> None:
        """Add one round's usage. Output that the provider did not report counts as `estimated_output`."""
        record = self._record
        usage = charge.usage
        with self._lock:
            if is_input_reported:
                record.input_tokens = (record.input_tokens or 0) + usage.input_tokens
                record.cached_tokens = (record.cached_tokens or 0) + usage.cached_tokens
                record.cache_write_tokens = (record.cache_write_tokens or 0) + usage.cache_write_tokens
            if is_output_reported:
                record.output_tokens = (record.output_tokens or 0) + usage.output_tokens
                record.reasoning_tokens = (record.reasoning_tokens or 0) + usage.reasoning_tokens
            else:
                record.estimated_output = (record.estimated_output or 0) + usage.output_tokens
        if not is_output_reported and charge.cost is not None:
            self.add_note("The provider reported no final usage, so the cost rests on our own count.")

    def add_note(self, note: str) -> None:
        """Add `note`, unless the record already has it."""
        with self._lock:
            if note not in self._record.notes:
                self._record.notes = (*self._record.notes, note)

    def add_warning(self, note: str) -> None:
        """Add `note`, and log it."""
        self.add_note(note)
        logger.warning("Call %s: %s", self.call_id, note)

    def build_report_headers(self) -> list[Header]:
        """Return the `x-windowfit-*` headers. `x-windowfit-cut` has the tokens that each section lost."""
        record = self._record
        cut_tokens = Counter[str]()
        for cut in record.cuts:
            cut_tokens[cut.section] += max(cut.before - cut.after, 0)
        values = {
            "id": record.id,
            "input-tokens": record.estimated_input,
            "cut": ", ".join(f"{section}={tokens}" for section, tokens in cut_tokens.items()),
            "step-down": self._step_down_settings,
            "silent-cut": "suspected" if record.silently_cut else None,
        }
        return [(f"x-windowfit-{name}", str(value)) for name, value in values.items() if value]

    def build_record(self, ledger: CostLedger, error: Exception | None, is_response_complete: bool) -> Record:
        """Return the final record. `error` is what the call raised, if anything."""
        record = self._record
        record.latency = perf_counter() - self._start_time
        if not record.shadow:
            record.cost = ledger.total_cost
        self._set_cost_comparison()
        record.rounds = ledger.round_count if record.fitted else 1
        if isinstance(error, ReplyCut):
            record.stop = "length"
        elif self._reply_round and not error:
            record.stop = record.stop or self._reply_round.stop_reason
        record.outcome = _get_error_outcome(error) if error else self._get_response_outcome(is_response_complete)
        if error and record.outcome == "refused":
            self.add_note(f"Refused: {_describe_refusal(error)}")
        # A round refers back to this builder, and the cycle would keep the request alive until a garbage collection.
        self._reply_round = None
        self._reply_rounds = []
        return record

    def _set_cost_comparison(self) -> None:
        """Set `uncut_cost` and `expected_cost`. Summaries and stages add to `cost` only, and so lower the saving."""
        record = self._record
        if record.cost is None or self.fitted is None:
            return
        report = self.fitted.report
        rounds = [reply_round.billed_round for reply_round in self._reply_rounds if reply_round.billed_round]
        if not report.is_input_cut:
            record.uncut_cost = record.expected_cost = record.cost
        elif rounds:
            record.uncut_cost = record.cost if record.shadow else compute_uncut_cost(report, rounds)
            record.expected_cost = compute_expected_cost(report, rounds, record.shadow)

    def _get_response_outcome(self, is_response_complete: bool) -> Outcome:
        reply_round = self._reply_round
        if reply_round and reply_round.has_overflow:
            return "overflow"
        if (self._record.status or 0) >= 300 or (reply_round and reply_round.has_error):
            return "error"
        if self._record.stop:
            return "answered"
        if not is_response_complete:
            return "cancelled"
        if reply_round and reply_round.is_stream:  # The stream ended without a stop reason.
            return "error"
        return "answered"


def _get_error_outcome(error: Exception) -> Outcome:
    is_refusal = isinstance(error, WindowfitError) and not isinstance(error, ReplyCut | UpstreamError)
    return "refused" if is_refusal else "error"


def _describe_refusal(error: Exception) -> str:
    """Return the sizes or amounts that the client was told. Other messages may quote the prompt, so are omitted."""
    if isinstance(error, DoesNotFit):
        return error.size_summary
    if isinstance(error, CostExceeded):
        return str(error)
    return f"{type(error).__name__} was raised. Its message is not recorded."
