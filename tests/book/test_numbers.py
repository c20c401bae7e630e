from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polybus.book import BadNumber, exact_price, exact_size, spell

prices = st.integers(0, 10**6).map(lambda micros: Decimal(micros).scaleb(-6))


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("2.01", "2.01"),
        ("0.50", "0.5"),
        (".5", "0.5"),
        ("007", "7"),
        ("100", "100"),
        ("0.0", "0"),
        ("1.1000000", "1.1"),
    ],
)
def test_a_size_keeps_its_exact_value(text, canonical):
    assert exact_size(text) == canonical


@pytest.mark.parametrize("text", ["NaN", "-1", "1.5", "0.1234567", "", ".", "1e-3", " 0.5", "0.5\n", "٠.٥", "0" * 99])  # noqa: RUF001
def test_a_price_that_cannot_be_one_is_refused(text):
    with pytest.raises(BadNumber, match="price"):
        exact_price(text)


@given(prices, prices)
def test_canonical_prices_sort_as_their_values_do(one, other):
    assert (exact_price(f"{one:f}") < exact_price(f"{other:f}")) == (one < other)


@pytest.mark.parametrize(("value", "text"), [("1E+2", "100"), ("1E-7", "0.0000001"), ("-0.00", "0"), ("-1.50", "-1.5")])
def test_amounts_are_spelled_without_exponent_or_padding(value, text):
    assert spell(Decimal(value)) == text
