"""What was sent, what was cut, and what it may cost."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any

from windowfit.errors import InvalidSetting
from windowfit.fitting.cuts import NON_INPUT_SECTIONS, Cut
from windowfit.prices import BillingTerms, Prices
from windowfit.section_specs import SECTION_ORDER

if TYPE_CHECKING:
    from windowfit.fitting.expansion.tool import ExpansionSource
    from windowfit.fitting.expected_cost import InputUsage
    from windowfit.fitting.report_format import Block
    from windowfit.lore import Active

_PLAIN_FIELDS = (
    "api",
    "model",
    "input_tokens",
    "upper",
    "exact",
    "input_budget",
    "window",
    "window_use",
    "output_reserve",
    "output_limit",
)
_LAZY_FIELDS = ("cuts", "before", "expected_usage", "uncut_usage")


def _format_money(amount: Decimal | None) -> str | None:
    return None if amount is None else f"{amount.normalize():f}"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Report:
    """`str()` gives a table. Apart from `lore`, it holds no prompt text. See docs/reference.md for each field."""

    api: str
    model: str | None
    input_tokens: int
    upper: int
    exact: bool
    input_budget: int
    window: int | None
    output_reserve: int
    output_limit: int | None
    cost: Decimal | None
    prices: Prices | None
    billing_terms: BillingTerms
    summary_tokens: int
    summary_cost: Decimal | None
    sections: dict[str, int]
    notes: tuple[str, ...]
    lore: Active | None
    # These require counting more text, such as what was omitted, which most calls never need.
    _cuts: Callable[[], list[Cut]] = field(repr=False)
    _before: Callable[[], dict[str, int]] = field(repr=False)
    _expected_usage: Callable[[], InputUsage] = field(repr=False)
    _uncut_usage: Callable[[dict[str, int]], InputUsage] = field(repr=False)

    @cached_property
    def cuts(self) -> list[Cut]:
        return self._cuts()

    @cached_property
    def before(self) -> dict[str, int]:
        """The tokens of each section before the fit."""
        return self._before()

    @cached_property
    def expected_usage(self) -> InputUsage:
        """The input tokens that are sent, and how many of them the provider's cache is expected to hold."""
        return self._expected_usage()

    @cached_property
    def uncut_usage(self) -> InputUsage:
        """The same for the request without any cut."""
        return self._uncut_usage(self.before) if self.is_input_cut else self.expected_usage

    @property
    def is_input_cut(self) -> bool:
        """Whether any cut concerns the input, as opposed to the output limit or the choice of model."""
        return any(cut.section not in NON_INPUT_SECTIONS for cut in self.cuts)

    @property
    def expected_cost(self) -> Decimal | None:
        """The cost of the input, with the stable prefix at the cached price, or None if no price is known."""
        return self.expected_usage.compute_cost(self.prices) if self.prices else None

    @property
    def uncut_cost(self) -> Decimal | None:
        """The same for the request without any cut, even if it exceeds the window."""
        return self.uncut_usage.compute_cost(self.prices) if self.prices else None

    @property
    def window_use(self) -> float | None:
        """The share of the window that the input and the output reserve take."""
        return (self.input_tokens + self.output_reserve) / self.window if self.window else None

    def _get_section_sizes(self) -> dict[str, dict[str, int]]:
        """Return the tokens before and after the fit of each section that has any, in prompt order."""
        sizes = {
            name: {"before": self.before.get(name, 0), "after": self.sections.get(name, 0)} for name in SECTION_ORDER
        }
        return {name: size for name, size in sizes.items() if any(size.values())}

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON values. Money is a string, so that it stays exact."""
        return {name: getattr(self, name) for name in _PLAIN_FIELDS} | {
            "input_tokens_before": sum(self.before.values()),
            "cost": _format_money(self.cost),
            "expected_cost": _format_money(self.expected_cost),
            "uncut_cost": _format_money(self.uncut_cost),
            "currency": self.prices.currency if self.prices else None,
            "summary_tokens": self.summary_tokens,
            "sections": self._get_section_sizes(),
            "cuts": [cut.to_dict() for cut in self.cuts],
            "notes": list(self.notes),
            "lore": self.lore.to_dict() if self.lore else None,
        }

    def __getstate__(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _LAZY_FIELDS}
        return self.__dict__ | values | dict.fromkeys(f"_{name}" for name in _LAZY_FIELDS)

    def __repr__(self) -> str:
        return f"<Report: {self.input_tokens:,} of {self.input_budget:,} input tokens for {self.model}>"

    def __str__(self) -> str:
        from windowfit.fitting.report_format import format_text

        return format_text(self._build_blocks())

    def _repr_html_(self) -> str:
        from windowfit.fitting.report_format import format_html

        return format_html(self._build_blocks())

    def _build_blocks(self) -> list[Block]:
        from windowfit.fitting.report_format import LoreText, build_blocks

        lore = None
        if self.lore and (self.lore.included or self.lore.skipped):
            lore = LoreText(str(self.lore), bool(self.lore.skipped))
        return build_blocks(self.to_dict(), lore)


@dataclass(frozen=True, slots=True)
class Fitted:
    """The result of a fit."""

    request: dict[str, Any]
    """Ready for the SDK or the wire. It shares with the original whatever did not change."""
    report: Report
    changed: bool
    lore: Active | None = None
    """Pass its `state` to the next reply."""
    summary: Any = None
    """A JSON value to pass to the next call."""
    _expansion_source: ExpansionSource | None = field(default=None, repr=False, compare=False)

    def expand(self, arguments: Mapping[str, Any] | str) -> str:
        """Return the result of a call to `expand_context` with `arguments`, which are an object or its JSON text."""
        if self._expansion_source is None:
            raise InvalidSetting("`expand` needs a request that was fitted with Budget(expand=True).")
        from windowfit.fitting.expansion.expander import Expander

        return Expander(self._expansion_source, self.report).expand(arguments)
