"""The inputs of one call, and the services that its stages use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from windowfit.budget import Budget
from windowfit.calls.calibration import CalibrationStore, ModelCalibration
from windowfit.calls.cost_ledger import CostLedger
from windowfit.calls.http import HttpRequest
from windowfit.calls.record_builder import RecordBuilder
from windowfit.calls.state_store import StateStore
from windowfit.calls.upstream_client import UpstreamClient
from windowfit.fitting.fallback import get_fallback_budget
from windowfit.flow import Blocking, Computation, Flow
from windowfit.formats import Route
from windowfit.options import FitOptions


@dataclass(frozen=True, slots=True)
class CallOptions:
    """The settings that an adapter passes with a request."""

    budget: Budget = field(default_factory=Budget)
    fit_options: FitOptions = field(default_factory=FitOptions)
    tenant: str = ""
    tags: Mapping[str, str] = field(default_factory=dict)
    summary_model: str | None = None
    """A model of the same upstream that summarises the dropped turns."""
    progress: Callable[[int, int, str], object] | None = None
    """Called during staged work with the finished step count, the total step count and a description."""
    is_trusted: bool = True
    """Whether the author of the request also set the caps. The proxy's clients did not."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CallContext:
    """What is fixed for a whole call. Values that change between rounds are arguments and results of the stages."""

    http_request: HttpRequest
    route: Route
    options: CallOptions
    model: str | None = None
    """The model that the client requested."""
    budget: Budget
    """The caller's budget for `model`. It sets the call's policies, such as `on_length`, for every round."""
    is_streaming: bool = False
    """Whether the client requested a stream."""
    requested_window: int | None = None
    """The `ParsedRequest.requested_window` of the client's request, which auxiliary requests inherit."""
    needs_thread: bool = False
    """Whether processing the request would delay the other calls on an event loop."""

    upstream: UpstreamClient
    ledger: CostLedger
    recorder: RecordBuilder
    state_store: StateStore
    calibration_store: CalibrationStore

    def get_calibration(self, model: str | None) -> ModelCalibration:
        return self.calibration_store.get_calibration(
            self.options.tenant, self.upstream.origin, model, self.requested_window
        )

    def get_configured_budget(self, model: str | None) -> Budget:
        """Return the caller's budget for `model`, which may be a fallback model or a summariser."""
        if model == self.model:
            return self.budget
        budget = self.options.budget
        if model:
            budget = get_fallback_budget(budget, model, bool(self.get_calibration(model).discovered_window))
        return budget.for_model(model)

    def get_calibrated_budget(self, model: str | None) -> Budget:
        """Return the configured budget for `model`, with its discovered window and observed limits."""
        budget = self.get_configured_budget(model)
        overrides: dict[str, Any] = self.get_calibration(model).get_overrides(budget, model)
        return replace(budget, **overrides) if overrides else budget

    def run_computation[T](self, function: Callable[[], T]) -> Flow[T]:
        """Return the result of `function`. With `needs_thread`, it runs off the event loop."""
        result: T = (yield Computation(function)) if self.needs_thread else function()
        return result

    def load_state(self, keys: list[str]) -> Flow[dict[str, Any]]:
        """Return the tenant's stored values for `keys`. If the store fails, add a warning and return none."""
        if not keys:
            return {}
        try:
            return dict((yield Blocking(partial(self.state_store.load, self.options.tenant, keys))))
        except Exception as error:
            self.recorder.add_warning(f"The conversation's state could not be read ({type(error).__name__}).")
            return {}

    def save_state(self, key: str, value: Any) -> Flow[None]:
        """Store `value` for the tenant. If the store fails, add a warning."""
        try:
            yield Blocking(partial(self.state_store.save, self.options.tenant, key, value))
        except Exception as error:
            self.recorder.add_warning(f"The conversation's state could not be saved ({type(error).__name__}).")
