import pytest

from polybus.polymarket.names import meanings, window_slugs

ID = "0x" + "ab" * 32


@pytest.mark.parametrize(
    ("text", "kind", "first"),
    [
        (f" {ID.upper()} ", "market", ("id", ID)),
        ("4541575165824", "market", ("token", "4541575165824")),
        ("will-it-rain", "market", ("slug", "will-it-rain")),
        ("will-it-rain", "event", ("event", "will-it-rain")),
        ("https://polymarket.com/event/weather/will-it-rain?tid=1#top", "market", ("slug", "will-it-rain")),
        ("https://polymarket.com/event/weather/will-it-rain", "event", ("event", "weather")),
        ("www.polymarket.com/es/event/weather/", "market", ("event", "weather")),
        ("polymarket.com/event/weather?via=https://t.co/x", "market", ("event", "weather")),
        ("polymarket.com/market/will-it-rain", "market", ("slug", "will-it-rain")),
        ("https://polymarket.com/sports/mlb/games/week/9/mlb-sea-cin", "market", ("event", "mlb-sea-cin")),
        ("BTC-up-or-down-5m", "market", ("series", "btc-updown-5m")),
        ("https://polymarket.com/event/btc-updown-5m-1791124200", "series", ("series", "btc-updown-5m")),
        ("btc-updown-5m-1791124200", "market", ("slug", "btc-updown-5m-1791124200")),
    ],
)
def test_the_likeliest_meaning_comes_first(text, kind, first):
    assert meanings(text, kind)[0] == first


def test_a_page_without_a_path_names_nothing():
    assert meanings("https://polymarket.com/", "market") == []


def test_window_slugs_run_from_the_open_window_to_the_first_beyond():
    slugs = window_slugs("eth-updown-15m", 1791124300_000, 1791125100_000)
    assert slugs == [f"eth-updown-15m-{start}" for start in (1791124200, 1791125100, 1791126000)]
    assert window_slugs("btc-updown-hourly", 0, 10**7) == []
