"""Records, results and prices: where they come from, and that none is seen before its time."""

import asyncio
import json
import subprocess
import sys
from decimal import Decimal

import pytest

from polybus.backtest import backtest
from polybus.exchange.archive import ArchiveError
from polybus.exchange.prices import PriceKey
from polybus.importer import catalogue
from polybus.polymarket.archives.rtds import read_prices
from polybus.sim import SimSettings
from polybus.sim.server import serve
from polybus.wire.market import Lifecycle, Market
from polybus.wire.prices import PriceUpdate
from tests.end_to_end.test_guides import commands
from tests.importer.captures import START_MS, Imported, iso, listen, write
from tests.importer.test_books import at, book, change
from tests.support import frames
from tests.support.cluster import ROOT
from tests.support.frames import MARKET, NO, YES
from tests.support.settings import environment, make_settings

OPENS_MS, ENDS_MS = 300_000, 600_000
SLUG = f"btc-updown-5m-{(START_MS + OPENS_MS) // 1000}"
WINDOW = {
    "conditionId": MARKET.market,
    "slug": SLUG,
    "outcomes": '["Up", "Down"]',
    "clobTokenIds": json.dumps([YES, NO]),
    "closed": True,
    "outcomePrices": '["1", "0"]',
    "orderPriceMinTickSize": 0.001,
    "feesEnabled": True,
    "feeSchedule": {"rate": 0.07, "exponent": 1},
    "cryptoMarketConfig": {"twapEnabled": True, "twapLookbackSeconds": 60},
    "events": [{"slug": SLUG, "eventMetadata": {"priceToBeat": 67000.5}}],
}
BOOKS = [book(OPENS_MS - 10_000), *(change(ms, str(ms)) for ms in range(OPENS_MS - 9000, ENDS_MS, 3000))]


def tick(ms, topic="crypto_prices_twap_sixty", symbol="btc/usd", **values):
    payload = {"symbol": symbol, "timestamp": START_MS + ms} | (values or {"value": 67000.5})
    return at(ms + 900, json.dumps({"topic": topic, "type": "update", "payload": payload}).encode())


def imported(tmp_path, *files, row=WINDOW, **options):
    (tmp_path / "rows.json").write_text(json.dumps([row], indent=2))
    paths = [write(tmp_path / f"{n}.gz", each, "polydata") for n, each in enumerate(files)]
    return Imported(tmp_path / "out", *paths, saved_rows=[tmp_path / "rows.json"], **options)


def first_ms(result, shows):
    """When any line first has a record that shows it."""
    records = ((at_us, getattr(message, "record", message)) for at_us, message in result.messages)
    times = (at_us for at_us, record in records if isinstance(record, Market) and shows(record))
    return next((at_us // 1000 - START_MS for at_us in times), None)


def shows_result(record):
    return record.winner or record.payouts or record.final or record.state in ("closed", "resolved")


def test_what_is_known_today_is_told_only_in_its_time(tmp_path):
    result = imported(tmp_path, BOOKS)
    news = result.of(Lifecycle)
    assert [each.type for _, each in news] == ["subscribed", "window_open", "price_to_beat", "resolved"]
    assert first_ms(result, lambda record: record.price_to_beat) == OPENS_MS + 2000
    assert first_ms(result, shows_result) == ENDS_MS + 120_000
    record = news[-1][1].record
    assert (record.winner, record.fee.rate, record.tick_size, record.price_to_beat) == (YES, "0.07", "0.01", "67000.5")


def test_a_fast_clock_does_not_bring_them_forward(tmp_path):
    result = imported(tmp_path, [(at_us + 100 * 10**6, frame) for at_us, frame in BOOKS])
    assert first_ms(result, lambda record: record.price_to_beat) == OPENS_MS + 102_000
    assert first_ms(result, shows_result) == ENDS_MS + 220_000


@pytest.mark.parametrize(
    ("closed_ms", "told_ms"), [(None, None), (700_000, 700_000), (400_000, 597_000), (86_400_000, None)]
)
def test_another_markets_result_waits_for_its_closing_time_and_its_last_event(tmp_path, closed_ms, told_ms):
    row = WINDOW | {"slug": "will-it-rain", "endDate": iso(1000 * (START_MS + OPENS_MS))}
    row["closedTime"] = closed_ms and iso(1000 * (START_MS + closed_ms))
    assert first_ms(imported(tmp_path, BOOKS, row=row), shows_result) == told_ms


def test_offline_there_is_no_fee_and_no_winner_unless_the_capture_has_one(tmp_path):
    result = Imported(tmp_path / "a", write(tmp_path / "a.gz", BOOKS))
    ((_, record),) = result.of(Market)
    assert (record.slug, record.fee, record.tick_size, set(record.tokens)) == (MARKET.market, None, "0.01", {YES, NO})
    assert first_ms(result, shows_result) is None

    resolved = at(650_000, frames.event("market_resolved", START_MS + 650_000, winning_asset_id=NO))
    result = Imported(tmp_path / "b", write(tmp_path / "b.gz", [*BOOKS, resolved]))
    assert first_ms(result, shows_result) == first_ms(result, lambda record: record.winner == NO) == 650_000
    assert result.statuses()[-1] == (650_000, "closed") and not result.gaps


def test_captured_prices_name_their_provider_and_set_the_price_to_beat(tmp_path):
    ticks = []
    for ms in range(OPENS_MS - 3000, OPENS_MS + 3000, 1000):
        ticks += tick(ms), tick(ms, "crypto_prices_chainlink"), tick(ms, "crypto_prices", "btcusdt", value=1)
        ticks.append(tick(ms, "crypto_prices", "ethusdt", value=2))
    result = imported(tmp_path, BOOKS, ticks)
    live = {
        (each.symbol, each.kind, each.provider, each.value)
        for _, each in result.of(PriceUpdate)
        if each.status == "live"
    }
    chainlink = {("btcusd", kind, "chainlink", "67000.5") for kind in ("spot", "twap")}
    assert live == {*chainlink, ("ethusd", "spot", "binance", "2")} and result.report.prices == 18
    assert first_ms(result, lambda record: record.price_to_beat_source == "chainlink") == OPENS_MS + 900
    at_us, last = result.of(PriceUpdate)[-1]
    assert last.status == "stale" and at_us // 1000 - START_MS <= OPENS_MS + 8000


@pytest.mark.parametrize(
    ("topic", "values", "exact"),
    [
        ("twap_sixty", {"full_accuracy_value": "67000123456789012345678"}, "67000.123456789012345678"),
        ("chainlink", {"value": 67000.12, "full_accuracy_value": "67000123000000000000000"}, "67000.123"),
        ("chainlink", {"value": 67000.12, "full_accuracy_value": "67000.1230"}, "67000.123"),
        ("chainlink", {"data": [{"timestamp": START_MS, "value": 0.1}]}, "0.1"),
    ],
)
def test_a_price_is_read_exactly(topic, values, exact):
    ticks = read_prices(tick(0, f"crypto_prices_{topic}", **values)[1].encode())
    assert ticks.points == [(START_MS, exact)]
    assert ticks.key in (PriceKey("btcusd", "spot"), PriceKey("btcusd", "twap", 60))


def test_the_example_bot_trades_an_imported_window_and_is_paid_out(tmp_path):
    def sale(ms):
        trade = {"asset_id": YES, "price": "0.3", "size": "50", "side": "SELL", "transaction_hash": f"0x{ms}"}
        return at(ms, frames.event("last_trade_price", START_MS + ms, **trade))

    seconds = range(OPENS_MS - 5000, ENDS_MS, 1000)
    ticks = [tick(ms, topic) for ms in seconds for topic in ("crypto_prices_twap_sixty", "crypto_prices_chainlink")]
    result = imported(tmp_path, sorted([*BOOKS, sale(OPENS_MS + 20_500)]), ticks)
    outcome = backtest(ROOT / "examples/market_maker.py", result.out, settings=make_settings())
    assert outcome.profit == Decimal(6)


async def test_gamma_is_asked_in_batches_and_then_not_again(tmp_path, monkeypatch):
    async with serve(SimSettings(markets=60, rate=0, depth=1, neg_risk_events=0, series=())) as simulator:
        lines = list(listen(simulator.venue, 1, step_ms=500))
        slugs = {key: market.slug for key, market in simulator.venue.markets.items()}
        settings = {"exchange_config.connections.gamma_url": simulator.gamma_url}

        def run(name, path, **options):
            return Imported(tmp_path / name, path, settings=settings, offline=False, **options)

        capture, table = write(tmp_path / "a.gz", lines), write(tmp_path / "a.parquet", lines, "pmxt")
        first = await asyncio.to_thread(run, "first", capture)
        assert {record.market: record.slug for _, record in first.of(Market)} == slugs
        for path in capture, table:
            one = await asyncio.to_thread(run, f"one{path.suffix}", path, only=[slug := min(slugs.values())])
            assert {record.slug for _, record in one.of(Market)} == {slug}
    assert (await asyncio.to_thread(run, "cached", capture)).report.without_record == 0

    monkeypatch.setattr(catalogue, "RETRY_SECS", 0)
    monkeypatch.setattr(catalogue, "OPEN_LASTS_SECS", 0)
    with pytest.raises(ArchiveError, match=r"cannot reach Gamma .* use --offline"):
        await asyncio.to_thread(run, "expired", capture)


def test_the_guide_goes_from_a_days_files_to_a_report(tmp_path):
    write(tmp_path / "BTC_clob.jsonl.gz", BOOKS, "polydata")
    write(tmp_path / "BTC_rtds.jsonl.gz", [tick(OPENS_MS)], "polydata")
    (tmp_path / "rows.json").write_text(json.dumps(WINDOW))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    importing, backtesting = commands("real-history", "polybus ")[:2]
    for args in [*importing, "--offline", "--markets", "rows.json"], backtesting:
        argv = [sys.executable, "-m", "polybus.cli", *args]
        done = subprocess.run(argv, env=environment(), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert (tmp_path / "maker.html").stat().st_size
