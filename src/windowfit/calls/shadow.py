"""Shadow mode: the record of a call whose original request was forwarded, with what a fit would have cut."""

from collections.abc import Callable
from time import perf_counter

from windowfit import catalog
from windowfit.calls.calibration import MAX_MODEL_NAME_CHARACTERS
from windowfit.calls.charges import compute_charge, get_billed_prices
from windowfit.calls.context import CallOptions
from windowfit.calls.cost_ledger import CostLedger
from windowfit.calls.http import HttpResponse, get_content_type
from windowfit.calls.record import Record
from windowfit.calls.record_builder import RecordBuilder
from windowfit.calls.savings import BilledRound
from windowfit.errors import DoesNotFit, InvalidInput, InvalidSetting
from windowfit.fitting.pipeline import fit_request
from windowfit.flow import run_flow
from windowfit.formats import DEFAULT_FORMAT, Route, parse_request
from windowfit.formats.framing import Framing
from windowfit.formats.json_fields import Json, parse_json_object
from windowfit.messages import StopReason
from windowfit.prices import BillingTerms, Prices


class ShadowCall:
    """Observes the response while it is relayed. Call `finish_response`, optionally `fit_body`, then `build_record`."""

    has_overflow = False

    def __init__(self, route: Route, options: CallOptions) -> None:
        self.billed_round: BilledRound | None = None
        self._route = route
        self._options = options
        self._recorder = RecordBuilder(route.api or "")
        self._recorder.set_caller(options.tenant, options.tags)
        self._recorder.set_reply_round(self)
        self._reply = (route.format or DEFAULT_FORMAT).create_response_parser()
        self._framing: Framing | None = None
        self._model: str | None = route.model
        self._start_time = perf_counter()
        self._latency = 0.0
        self._error: Exception | None = None
        self._is_complete = False
        self._is_evaluated = False
        self._is_fitted = False
        self._billing_terms = BillingTerms()

    @property
    def id(self) -> str:
        return self._recorder.call_id

    @property
    def stop_reason(self) -> StopReason | None:
        return self._reply.stop_reason

    @property
    def is_stream(self) -> bool:
        return self._framing is not None

    @property
    def has_error(self) -> bool:
        return bool(self._reply.error)

    def observe_head(self, response: HttpResponse) -> None:
        self._recorder.set_status(response.status)
        if self._route.format:
            content_type = get_content_type(response)
            self._framing = self._route.format.detect_stream_framing(content_type, self._route.is_streaming)

    def observe_body(self, body: bytes) -> None:
        """Parse the complete body of a response that is not a stream."""
        if fields := parse_json_object(body):
            self._reply.parse_body(fields)

    def observe_chunk(self, chunk: bytes) -> None:
        """Parse the next bytes of a stream, or `b""` at its end."""
        if self._framing:
            for frame in self._framing.feed(chunk) if chunk else self._framing.flush():
                if frame.event:
                    self._reply.parse_event(frame.event)
            if self._reply.text_chunks or self._reply.other_chunks:
                self._recorder.mark_first_token()

    def finish_response(self, error: Exception | None, is_complete: bool) -> None:
        self._latency = perf_counter() - self._start_time
        self._error = error
        self._is_complete = is_complete

    def fit_body(self, body: bytes, resolve_options: Callable[[Json], CallOptions]) -> None:
        """Fit the request without sending anything: no summary is written, and no window is discovered."""
        self._is_evaluated = True
        fields = parse_json_object(body) or {}
        model = self._route.resolve_model(fields)
        self._model = model and model[:MAX_MODEL_NAME_CHARACTERS]
        if not self._route.api:
            self._recorder.add_note("Its path takes a format that windowfit does not read.")
            return
        try:
            options = self._options = resolve_options(fields)
            self._recorder.set_caller(options.tenant, options.tags)
            request = parse_request(fields, self._route.api, self._model)
            self._billing_terms = request.get_billing_terms()
            self._recorder.set_fitted(run_flow(fit_request(request, options.budget, options.fit_options)))
            self._is_fitted = True
        except DoesNotFit as error:
            self._recorder.add_note(
                f"It would have been refused: it needs {error.needed:,} input tokens, and {error.available:,} are "
                "available."
            )
        except InvalidSetting:
            self._recorder.add_note("It could not be fitted. Set the model's window or max_input, and its prices.")
        except InvalidInput:  # The message may quote the prompt.
            self._recorder.add_note(f"It is not a valid {self._route.api} request.")

    def build_record(self) -> Record:
        """Return the record. Its usage and `cost` are those of the original request, as the provider billed it."""
        recorder = self._recorder
        if not self._is_evaluated:
            recorder.add_note("It was not fitted, because the proxy was busy or stopping.")
        recorder.set_request(self._model, self.is_stream)  # A fit may have chosen a fallback model.
        if isinstance(self._reply.model, str):
            recorder.set_served_model(self._reply.model)
        prices = self._get_prices()
        cost = None
        if usage := self._reply.usage:
            charge = compute_charge(prices, self._billing_terms, self._reply, usage)
            cost = charge.cost
            if billed_prices := get_billed_prices(prices, self._billing_terms, self._reply):
                self.billed_round = BilledRound(charge.usage, billed_prices, usage.has_cache_tokens)
            recorder.add_charge(charge, is_input_reported=True, is_output_reported=True)
        recorder.mark_shadow(cost)
        record = recorder.build_record(CostLedger(), self._error, self._is_complete)
        record.fitted = self._is_fitted
        record.rounds = 1
        record.latency = self._latency
        if prices:
            record.currency = prices.currency
        return record

    def _get_prices(self) -> Prices | None:
        catalog_entry = catalog.lookup(self._model) if self._model else None
        return self._options.budget.for_model(self._model).prices or (catalog_entry.prices if catalog_entry else None)
