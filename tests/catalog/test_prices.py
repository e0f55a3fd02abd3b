import pickle
import sys
import tomllib
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from windowfit.errors import InvalidSetting
from windowfit.prices import Prices

TIERED_PRICES = Prices(3, 15, "0.3", 3.75, [(200_000, Prices(6, 22.5, 0.6, 7.5))])


@pytest.mark.parametrize(
    "value", [Prices("0.1", 10), (0.1, 10), ["0.10", 10.0], "0.1, 10", {"input": 0.1, "output": 10}]
)
def test_every_input_form_parses_to_the_same_value(value):
    assert {Prices.parse(value)} == {Prices(Decimal("0.1"), Decimal(10))}


def test_tiers_are_read_from_toml():
    text = """
    input = 3
    output = 15
    cached_input = 0.3
    cache_write = 3.75
    tiers = [{above = 200_000, input = 6, output = 22.5, cached_input = 0.6, cache_write = 7.5}]
    """
    assert Prices.parse(tomllib.loads(text)) == TIERED_PRICES == pickle.loads(pickle.dumps(TIERED_PRICES))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        *(
            ((invalid, 1), "prices.input must be")
            for invalid in (-1, "nan", float("inf"), True, None, "$2", "1e999999")
        ),
        *((invalid, "such as 2.50,10") for invalid in ("2.5", "1,2,3", 3, None)),
        ({"input": 1}, "prices.output is missing"),
        ({"input": 1, "output": 1, "cached": 1}, "Did you mean 'cached_input'"),
        ({"input": 1, "output": 1, "tiers": 5}, "must be a list"),
        ({"input": 1, "output": 1, "tiers": [{"input": 2, "output": 2}]}, r"tiers\[0\] needs a threshold"),
        ({"input": 1, "output": 1, "tiers": [(9, "2,2"), (9, "3,3")]}, r"tiers\[1\] repeats"),
    ],
)
def test_invalid_price_is_named_in_the_error(value, message):
    with pytest.raises(InvalidSetting, match=message):
        Prices.parse(value)


def test_cached_tokens_are_part_of_the_input():
    assert TIERED_PRICES.cost(100_000, 1000, cached_tokens=80_000, cache_write_tokens=10_000) == Decimal("0.1065")
    assert Prices(2, 8).cost(1000, 0, cached_tokens=900, cache_write_tokens=100) == Decimal("0.002")
    assert Prices(2, 8, cached_input=0).cost(1000, 0, cached_tokens=1000) == 0


def test_tier_price_applies_to_every_token():
    assert TIERED_PRICES.cost(200_000, 1000) == Decimal("0.615")
    assert TIERED_PRICES.cost(200_001, 1000) == Decimal("1.222506")


def test_input_within_stops_at_an_unaffordable_tier():
    assert TIERED_PRICES.input_within(Decimal(1), 1000) == 200_000


def test_free_input_is_unlimited_unless_the_output_exceeds_the_amount():
    assert Prices(0, 10).input_within(Decimal("0.01"), 1000) == sys.maxsize
    assert Prices(0, 10).input_within(Decimal("0.01"), 1001) == 0


@settings(derandomize=True, deadline=None)
@given(st.decimals(0, 4, places=4), st.integers(0, 60_000), st.booleans())
def test_input_within_is_the_largest_affordable_input(money, output_tokens, cache_write):
    def compute_cost(tokens):
        return TIERED_PRICES.cost(tokens, output_tokens, cache_write_tokens=tokens if cache_write else 0)

    tokens = TIERED_PRICES.input_within(money, output_tokens, cache_write)
    assert compute_cost(tokens + 1) > money
    assert compute_cost(tokens) <= money or tokens == 0
