"""What this process has observed about each model: its real limits, and how counts compare with billed usage."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from math import ceil
from threading import Lock
from time import monotonic
from typing import NamedTuple

from windowfit import catalog
from windowfit.budget import Budget
from windowfit.catalog.request_limits import RequestLimits
from windowfit.fitting.report import Report
from windowfit.messages import Prompt, ToolCall, ToolResult

# An observed limit expires, since the server may be restarted with a larger one.
_LIMIT_TTL_SECONDS = 900
_MAX_MODEL_COUNT = 4096
_MAX_SNAPSHOT_COUNT = 4096
MAX_MODEL_NAME_CHARACTERS = 2048
_USAGE_DECAY = 0.8
# The correction is rounded to twentieths, so that the cut point is stable from one turn to the next.
_CORRECTION_STEP_COUNT = 20
_FIXED_SECTIONS = ("instructions", "tools", "response_format")

# Billed input must be this far below the estimate to show that the server truncated the prompt.
_MIN_SHORTFALL_TOKENS = 200
_EXACT_SHORTFALL_RATIO = 0.1
_BOUNDARY_SHORTFALL_RATIO = 0.2
_ESTIMATED_SHORTFALL_RATIO = 0.45
_MIN_BOUNDARY_TOKENS = 2000
_BOUNDARY_TOLERANCE_TOKENS = 8


class _ObservedLimit(NamedTuple):
    tokens: int
    expires_at: float


@dataclass(slots=True)
class ModelCalibration:
    """The observations for one tenant and one model of one server. Concurrent calls share it."""

    is_tokenizer_loaded: bool = False
    has_usage_snapshots: bool = False
    """False if looking up a conversation's `UsageSnapshot` is certain to fail."""
    has_prompt_cache: bool = False
    """Whether the server has reported a cache read or a cache write."""
    discovered_window: int | None = None
    discovery_expires_at: float = 0
    """The monotonic time at which the server is queried again, or 0 if it never was."""
    _limits: dict[str, _ObservedLimit] = field(default_factory=dict)
    _request_limits: RequestLimits = field(default_factory=RequestLimits)
    _request_limits_expire_at: float = 0
    _rejected_fields: frozenset[str] = frozenset()
    _rejected_fields_expire_at: float = 0
    _billed_token_sum: float = 0
    _upper_bound_sum: float = 0

    def set_limit(self, setting: str, tokens: int) -> None:
        """Keep an observed value of `window`, `input_cap` or `max_input` until it expires."""
        self._limits = {**self._limits, setting: _ObservedLimit(tokens, monotonic() + _LIMIT_TTL_SECONDS)}

    def set_request_limits(self, limits: RequestLimits) -> None:
        """Keep observed limits on the image count and the byte size until they expire."""
        self._request_limits = limits.intersect(self.get_request_limits())
        self._request_limits_expire_at = monotonic() + _LIMIT_TTL_SECONDS

    def get_request_limits(self) -> RequestLimits:
        return self._request_limits if self._request_limits_expire_at > monotonic() else RequestLimits()

    def add_rejected_fields(self, names: frozenset[str]) -> None:
        """Keep the optional fields that the server rejects until they expire."""
        self._rejected_fields = names | self.get_rejected_fields()
        self._rejected_fields_expire_at = monotonic() + _LIMIT_TTL_SECONDS

    def get_rejected_fields(self) -> frozenset[str]:
        return self._rejected_fields if self._rejected_fields_expire_at > monotonic() else frozenset()

    def get_overrides(self, budget: Budget, model: str | None) -> dict[str, int]:
        """Return the settings of `budget` that the observations change. An observed limit only tightens a setting."""
        overrides = {}
        if self.discovered_window and budget.discover and not budget.window:
            overrides["window"] = self.discovered_window
        for setting, limit in self._limits.items():
            if limit.expires_at > monotonic():
                catalog_entry = catalog.lookup(model) if model else None
                current = getattr(budget, setting) or overrides.get(setting) or getattr(catalog_entry, setting, None)
                overrides[setting] = min(limit.tokens, current or limit.tokens)
        if window := overrides.get("window"):  # `margin` and `output` were chosen for a larger window.
            if budget.margin > window // 4:
                overrides["margin"] = window // 4
            if isinstance(budget.output, int) and budget.output > window // 2:
                overrides["output"] = window // 2
        return overrides

    def add_usage(self, report: Report, billed_tokens: int) -> None:
        """Update the ratio of billed tokens to the upper bound."""
        # In a short prompt, a gateway's hidden preamble would look like a less efficient tokenizer.
        if report.upper * 4 >= report.input_budget and billed_tokens <= 2 * report.upper:
            self._billed_token_sum = self._billed_token_sum * _USAGE_DECAY + billed_tokens
            self._upper_bound_sum = self._upper_bound_sum * _USAGE_DECAY + report.upper

    def predict_billed_tokens(self, upper_bound: int) -> int:
        """Return the input that a request of `upper_bound` is likely to be billed for, and at least `upper_bound`."""
        if not self._upper_bound_sum:
            return upper_bound
        return max(upper_bound, round(upper_bound * self._billed_token_sum / self._upper_bound_sum))


class UsageSnapshot(NamedTuple):
    """The billed input of a conversation when it was last sent uncut."""

    billed_tokens: int
    upper_bound: int
    fixed_section_tokens: tuple[int, ...]

    @classmethod
    def from_report(cls, report: Report, billed_tokens: int) -> UsageSnapshot:
        return cls(billed_tokens, report.upper, _get_fixed_section_tokens(report))

    def extrapolate_tokens(self, report: Report) -> int | None:
        """Return an upper bound for a later turn that estimates only its new messages, or None if more changed."""
        if self.fixed_section_tokens != _get_fixed_section_tokens(report) or report.upper < self.upper_bound:
            return None
        return self.billed_tokens + report.upper - self.upper_bound


def _get_fixed_section_tokens(report: Report) -> tuple[int, ...]:
    return tuple(report.sections.get(section, 0) for section in _FIXED_SECTIONS)


class CalibrationStore:
    """Calibrations and usage snapshots. Clients choose the keys, so the least recently used entries are evicted.

    It is not a partition of `windowfit.cache`: its entries cannot be recomputed, and they change what is sent.
    """

    def __init__(self) -> None:
        self._calibrations: OrderedDict[Hashable, ModelCalibration] = OrderedDict()
        self._snapshots: OrderedDict[Hashable, UsageSnapshot] = OrderedDict()
        self._lock = Lock()

    def get_calibration(
        self, tenant: str, origin: str, model: str | None, requested_window: int | None = None
    ) -> ModelCalibration:
        """Return the calibration of `model`, which is created on first use. Each `requested_window` has its own."""
        key = (tenant, origin, model[:MAX_MODEL_NAME_CHARACTERS] if model else model, requested_window)
        with self._lock:
            calibration = self._calibrations.get(key) or ModelCalibration()
            _put_entry(self._calibrations, key, calibration, _MAX_MODEL_COUNT)
        return calibration

    def get_snapshot(self, key: Hashable) -> UsageSnapshot | None:
        return self._snapshots.get(key)

    def put_snapshot(self, key: Hashable, snapshot: UsageSnapshot) -> None:
        with self._lock:
            _put_entry(self._snapshots, key, snapshot, _MAX_SNAPSHOT_COUNT)


def _put_entry[V](entries: OrderedDict[Hashable, V], key: Hashable, value: V, max_count: int) -> None:
    entries[key] = value
    entries.move_to_end(key)
    if len(entries) > max_count:
        entries.popitem(last=False)


def correct_input_budget(input_budget: int, upper_bound: int, actual_tokens: int) -> int:
    """Return `input_budget` in windowfit's tokens, given that a request of `upper_bound` takes `actual_tokens`."""
    step_count = ceil(actual_tokens * _CORRECTION_STEP_COUNT / upper_bound)
    return max(input_budget * _CORRECTION_STEP_COUNT // step_count, 1)


def has_server_side_input(prompt: Prompt) -> bool:
    """Return whether the server adds billed input: a stored conversation, or the results of its own tools."""
    return bool(prompt.server_input_fields) or any(tool.kind not in ("function", "custom") for tool in prompt.tools)


def is_usage_below_estimate(report: Report, billed_tokens: int) -> bool:
    """Return whether `billed_tokens` is too low for a counting error to explain it."""
    if report.exact:
        ratio = _EXACT_SHORTFALL_RATIO
    elif is_at_window_boundary(billed_tokens, report.window):
        ratio = _BOUNDARY_SHORTFALL_RATIO
    else:
        ratio = _ESTIMATED_SHORTFALL_RATIO
    shortfall = report.input_tokens - billed_tokens
    return billed_tokens > 0 and shortfall > max(_MIN_SHORTFALL_TOKENS, ratio * report.input_tokens)


def is_at_window_boundary(billed_tokens: int, window: int | None) -> bool:
    """Return whether `billed_tokens` is just below `window` or a power of two.

    A server that truncates fills its window, or half of it, and windows are nearly always powers of two.
    """
    if billed_tokens < _MIN_BOUNDARY_TOKENS:
        return False
    next_power_of_two = 1 << (billed_tokens - 1).bit_length()
    return any(0 <= size - billed_tokens <= _BOUNDARY_TOLERANCE_TOKENS for size in (window or 0, next_power_of_two))


def is_text_only(prompt: Prompt) -> bool:
    """Return whether `prompt` has only text. Servers bill other parts differently, and many omit old reasoning."""
    for message in prompt.messages:
        for part in message.parts:
            if type(part) is ToolResult:
                for content in part.content:
                    if type(content) is not str:
                        return False
            elif type(part) is not str and type(part) is not ToolCall:
                return False
    return not prompt.extra_parts
