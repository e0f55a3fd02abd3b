"""The token prices of a model, and the cost of a call."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from sys import maxsize
from typing import Any

from windowfit.errors import InvalidSetting, suggest_name
from windowfit.validation import parse_decimal

type Amount = Decimal | int | float | str

DEFAULT_CURRENCY = "USD"

_TOKENS_PER_PRICE_UNIT = 1_000_000
_MAX_PRICE = Decimal(10**12)
_MAX_FACTOR = 100
RATE_NAMES = ("input", "output", "cached_input", "cache_write", "long_cache_write", "audio_input", "audio_output")
_FIELD_NAMES = (*RATE_NAMES, "tiers", "currency", "service_tiers")
# For a model that lists no such price: the highest factor that is common among the models that do.
_DEFAULT_SERVICE_TIER_FACTORS = {
    "batch": Decimal("0.5"),
    "flex": Decimal("0.5"),
    "priority": Decimal(2),
    "fast": Decimal(2),
    "ultrafast": Decimal(6),
}
_DEFAULT_LONG_CACHE_WRITE_FACTOR = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class BillingTerms:
    """The properties of a request, other than its size, that determine its prices."""

    service_tiers: tuple[str, ...] = ()
    """The names in `Prices.service_tiers` that apply."""
    can_write_cache: bool = False
    has_long_cache_ttl: bool = False
    has_audio_input: bool = False
    has_audio_output: bool = False


@dataclass(frozen=True, slots=True, init=False)
class Prices:
    """Prices per million tokens. `cached_input` and `cache_write` default to the price of `input`.

    `tiers` holds (threshold, prices) pairs. A call whose input is above a threshold pays that tier's prices for all
    of its tokens, which is how providers bill a long context. In TOML, a tier is a table of prices with `above`.
    `long_cache_write` is for a TTL of an hour or more, and defaults to twice the price of `cache_write`.
    `audio_input` and `audio_output` default to the prices of text. `service_tiers` maps a name such as `priority` to
    the factor by which it multiplies all prices.
    `currency` is a three-letter code. Amounts in different currencies are kept separate and never converted.
    """

    input: Decimal
    output: Decimal
    cached_input: Decimal | None
    cache_write: Decimal | None
    tiers: tuple[tuple[int, Prices], ...]
    currency: str
    long_cache_write: Decimal | None
    audio_input: Decimal | None
    audio_output: Decimal | None
    service_tiers: tuple[tuple[str, Decimal], ...]

    def __init__(
        self,
        input: Amount,
        output: Amount,
        cached_input: Amount | None = None,
        cache_write: Amount | None = None,
        tiers: Iterable[tuple[int, Any] | Mapping[str, Any]] = (),
        currency: str = DEFAULT_CURRENCY,
        *,
        long_cache_write: Amount | None = None,
        audio_input: Amount | None = None,
        audio_output: Amount | None = None,
        service_tiers: Mapping[str, Amount] | Iterable[tuple[str, Amount]] = (),
    ) -> None:
        optional_rates = {
            "cached_input": cached_input,
            "cache_write": cache_write,
            "long_cache_write": long_cache_write,
            "audio_input": audio_input,
            "audio_output": audio_output,
        }
        values = {
            "input": _validate_price("input", input),
            "output": _validate_price("output", output),
            **{name: None if rate is None else _validate_price(name, rate) for name, rate in optional_rates.items()},
            "tiers": _validate_tiers(tiers),
            "currency": validate_currency("prices.currency", currency),
            "service_tiers": _validate_service_tiers(service_tiers),
        }
        for name, value in values.items():
            object.__setattr__(self, name, value)

    @classmethod
    def parse(cls, value: object) -> Prices:
        """Return prices from a `Prices`, `(input, output[, currency])`, "IN,OUT[,CURRENCY]" or a mapping of fields.

        Raise `InvalidSetting` if `value` is none of these, or if a field is invalid.
        """
        if isinstance(value, Prices):
            return value
        if isinstance(value, Mapping):
            for key in value:
                if key not in _FIELD_NAMES:
                    raise InvalidSetting(f"prices.{key} is unknown. {suggest_name(key, _FIELD_NAMES)}")
            for key in ("input", "output"):
                if key not in value:
                    raise InvalidSetting(f"prices.{key} is missing. Set it to the price per million {key} tokens.")
            return cls(**value)
        parts: Any = value.split(",") if isinstance(value, str) else value
        match parts:
            case [input_price, output_price]:
                return cls(input_price, output_price)
            case [input_price, output_price, str(currency)] if currency.strip().isalpha():
                return cls(input_price, output_price, currency=currency)
        raise InvalidSetting(
            "prices must be the prices per million input and output tokens, such as 2.50,10 or 18,72,CNY; "
            f"got {value!r}."
        )

    def cost(
        self,
        input_tokens: int,
        output_tokens: int,
        cached_tokens: int = 0,
        cache_write_tokens: int = 0,
        *,
        long_cache_write_tokens: int = 0,
        audio_input_tokens: int = 0,
        audio_output_tokens: int = 0,
    ) -> Decimal:
        """Return the cost of one call.

        `input_tokens` includes `cached_tokens`, `cache_write_tokens` and the uncached `audio_input_tokens`.
        `cache_write_tokens` includes `long_cache_write_tokens`, and `output_tokens` includes `audio_output_tokens`.
        """
        tier = next((prices for threshold, prices in reversed(self.tiers) if input_tokens > threshold), self)
        uncached_tokens = max(0, input_tokens - cached_tokens - cache_write_tokens)
        audio_input_tokens = min(audio_input_tokens, uncached_tokens)
        audio_output_tokens = min(audio_output_tokens, output_tokens)
        long_cache_write_tokens = min(long_cache_write_tokens, cache_write_tokens)
        token_counts = {
            "input": uncached_tokens - audio_input_tokens,
            "audio_input": audio_input_tokens,
            "cached_input": cached_tokens,
            "cache_write": cache_write_tokens - long_cache_write_tokens,
            "long_cache_write": long_cache_write_tokens,
            "output": output_tokens - audio_output_tokens,
            "audio_output": audio_output_tokens,
        }
        costs = [token_count * tier._get_rate(name) for name, token_count in token_counts.items() if token_count]
        return sum(costs, Decimal(0)) / _TOKENS_PER_PRICE_UNIT

    def for_service_tier(self, name: str) -> Prices:
        """Return the prices of the service tier `name`, such as `batch`. An unknown tier has the standard prices."""
        return self._scale_rates(self._get_service_tier_factor(name))

    def get_worst_case(self, terms: BillingTerms) -> Prices:
        """Return prices whose `input` and `output` are the most that a token can cost under `terms`."""
        prices = self._select_highest_rates(terms)
        for name in terms.service_tiers:
            # A request for a discounted tier can be served at the standard prices.
            prices = prices._scale_rates(max(self._get_service_tier_factor(name), Decimal(1)))
        return prices

    def _select_highest_rates(self, terms: BillingTerms) -> Prices:
        applies_by_rate = {
            "input": True,
            "cache_write": terms.can_write_cache,
            "long_cache_write": terms.can_write_cache and terms.has_long_cache_ttl,
            "audio_input": terms.has_audio_input,
        }
        input_rate = max(self._get_rate(name) for name, applies in applies_by_rate.items() if applies)
        output_rate = max(self.output, self._get_rate("audio_output")) if terms.has_audio_output else self.output
        if input_rate == self.input and output_rate == self.output and not self.tiers:
            return self
        tiers = [(threshold, prices._select_highest_rates(terms)) for threshold, prices in self.tiers]
        return Prices(input_rate, output_rate, tiers=tiers, currency=self.currency)

    def _get_rate(self, name: str) -> Decimal:
        """Return the price in the field `name`, or its default."""
        rate: Decimal | None = getattr(self, name)
        if rate is not None:
            return rate
        if name == "long_cache_write":
            return _DEFAULT_LONG_CACHE_WRITE_FACTOR * self._get_rate("cache_write")
        return self.output if name == "audio_output" else self.input

    def _get_service_tier_factor(self, name: str) -> Decimal:
        return (_DEFAULT_SERVICE_TIER_FACTORS | dict(self.service_tiers)).get(name, Decimal(1))

    def _scale_rates(self, factor: Decimal) -> Prices:
        if factor == 1:
            return self
        rates = {name: getattr(self, name) for name in RATE_NAMES}
        return Prices(
            **{name: rate * factor for name, rate in rates.items() if rate is not None},
            tiers=[(threshold, prices._scale_rates(factor)) for threshold, prices in self.tiers],
            currency=self.currency,
            service_tiers=self.service_tiers,
        )

    def input_within(self, money: Decimal, output_tokens: int, cache_write: bool = False) -> int:
        """Return the largest input size up to which no call with `output_tokens` costs more than `money`.

        Return 0 if the output alone costs more, and `sys.maxsize` if input is free. With `cache_write`, each input
        token has the price of a cache write, if that is higher.
        """
        tiers = [(0, self), *self.tiers]
        tier_ends = [*(threshold for threshold, _ in self.tiers), maxsize]
        for (tier_start, tier), tier_end in zip(tiers, tier_ends, strict=True):
            input_allowance = money * _TOKENS_PER_PRICE_UNIT - output_tokens * tier.output
            input_price = max(tier.input, tier.cache_write or 0) if cache_write else tier.input
            if input_allowance < 0:
                return tier_start
            if input_allowance < tier_end * input_price:
                return max(tier_start, int(input_allowance // input_price))
        return maxsize


def _validate_price(name: str, value: object) -> Decimal:
    price = parse_decimal(value)
    if price is None or not 0 <= price <= _MAX_PRICE:
        raise InvalidSetting(
            f"prices.{name} must be a number from 0 to {_MAX_PRICE:,}, per million tokens; got {value!r}."
        )
    return price


def validate_currency(path: str, value: object) -> str:
    """Return `value` as an upper-case currency code."""
    code = str(value).strip().upper()
    if not (len(code) == 3 and code.isascii() and code.isalpha()):
        raise InvalidSetting(f"{path} must be a three-letter code, such as EUR; got {value!r}.")
    return code


def _validate_service_tiers(value: Any) -> tuple[tuple[str, Decimal], ...]:
    """Return (name, factor) pairs in the order of their names, from a mapping or from pairs."""
    try:
        raw_factors = dict(value)
    except TypeError, ValueError:
        raise InvalidSetting(
            f"prices.service_tiers must be a table of factors, such as {{priority = 2}}; got {value!r}."
        ) from None
    factors = {}
    for name, raw_factor in raw_factors.items():
        factor = parse_decimal(raw_factor)
        if factor is None or not 0 < factor <= _MAX_FACTOR:
            raise InvalidSetting(
                f"prices.service_tiers.{name} must be a factor above 0 and up to {_MAX_FACTOR}; got {raw_factor!r}."
            )
        factors[str(name).lower()] = factor
    return tuple(sorted(factors.items()))


def _validate_tiers(value: object) -> tuple[tuple[int, Prices], ...]:
    """Return (threshold, prices) pairs in ascending order, from pairs or from mappings with the key `above`."""
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise InvalidSetting(f"prices.tiers must be a list of tiers; got {value!r}.")
    prices_by_threshold: dict[int, Prices] = {}
    for index, tier in enumerate(value):
        match tier:
            case {"above": int(threshold), **rates} | (int(threshold), rates) if (
                threshold > 0 and threshold is not True
            ):
                prices = Prices.parse(rates)
            case _:
                raise InvalidSetting(
                    f"prices.tiers[{index}] needs a threshold in tokens and prices, such as "
                    f"{{above = 200000, input = 6, output = 22.5}}; got {tier!r}."
                )
        if threshold in prices_by_threshold or prices.tiers:
            raise InvalidSetting(f"prices.tiers[{index}] repeats a threshold or nests tiers. List each tier once.")
        prices_by_threshold[threshold] = prices
    return tuple(sorted(prices_by_threshold.items()))
