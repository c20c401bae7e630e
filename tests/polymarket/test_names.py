from datetime import datetime

import pytest

from polybus.polymarket.names import meanings, window_of, window_slugs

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
        (ID[:-2].upper(), "market", ("id", ID[:-2] + "00")),
        ("polymarket.com/zh-hant/event/noon-heat?marketSlug=noon-heat-31c", "market", ("slug", "noon-heat-31c")),
        ("polymarket.com/zh-hant/event/noon-heat?marketSlug=noon-heat-31c", "event", ("event", "noon-heat")),
        ("polymarket.com/sports/nba/a-b?tid=1&marketSlug=a-b-total#top", "market", ("slug", "a-b-total")),
        ("polymarket.com/event/noon-heat?marketSlug=", "market", ("event", "noon-heat")),
        ("polymarket.com/pt-br/esports/cs2/a-b", "market", ("event", "a-b")),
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


@pytest.mark.parametrize(
    ("series", "now", "bounds"),
    [
        ("abc-updown-4h", "2026-12-29T14:30", ["2026-12-29T13:00", "2026-12-29T17:00", "2026-12-29T21:00"]),
        ("abc-updown-4h", "2026-07-01T16:00", ["2026-07-01T16:00", "2026-07-01T20:00", "2026-07-02T00:00"]),
        ("abc-updown-4h", "2027-03-14T07:30", ["2027-03-14T05:00", "2027-03-14T08:00", "2027-03-14T12:00"]),
        ("abc-updown-4h", "2026-11-01T06:30", ["2026-11-01T04:00", "2026-11-01T09:00", "2026-11-01T13:00"]),
        ("abc-updown-4h", "2026-11-01T08:30", ["2026-11-01T04:00", "2026-11-01T09:00", "2026-11-01T13:00"]),
        ("abc-updown-2h", "2027-03-14T07:30", ["2027-03-14T07:00", "2027-03-14T08:00", "2027-03-14T10:00"]),
        ("abc-updown-1d", "2026-11-02T04:30", ["2026-11-01T04:00", "2026-11-02T05:00", "2026-11-03T05:00"]),
        ("abc-updown-1h", "2026-11-01T05:30", ["2026-11-01T05:00", "2026-11-01T06:00", "2026-11-01T07:00"]),
    ],
)
def test_windows_longer_than_an_hour_follow_new_yorks_clock(series, now, bounds):
    now_ms, *ms = (1000 * int(datetime.fromisoformat(f"{each}Z").timestamp()) for each in (now, *bounds))
    windows = [window_of(slug) for slug in window_slugs(series, now_ms, now_ms)]
    assert windows == [(series, ms[0], ms[1]), (series, ms[1], ms[2])]
