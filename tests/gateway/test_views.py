import json
import time

from polybus.client import MarketBook, Replica
from polybus.gateway.views import MAX_POINTS, MAX_TRADES, FrameEncoder, GapEntry, MarketTable
from tests.client.publisher import Source


class Held:
    def __init__(self, number=1):
        self.source, self.connected = Source(number), True
        self.market = self.source.record.market
        self.book = MarketBook(self.market, Replica(3600), lambda: self.connected, self.source.record)
        self.hear(self.source.snapshot())

    def hear(self, message):
        self.book.replica.receive(message, time.monotonic())

    def bid(self, price, size="1"):
        self.hear(self.source.update(bids=[(price, size)]))


def update(table, now_ms, *held):
    table.update({each.market: each.book for each in held}, {}, now_ms)


def frame(cursor, table, **sections):
    return json.loads(cursor.frame(7, table, sections))


def test_a_page_gets_everything_once_and_then_only_the_latest_of_what_changed():
    table, cursor, one, two = MarketTable(), FrameEncoder(), Held(1), Held(2)
    update(table, 0, one, two)
    first = frame(cursor, table, health=b"1")
    assert [listing["slug"] for listing in first["listings"]] == ["market-1", "market-2"]
    assert first["quotes"][0] == [1, "live", ["0.4", "10"], ["0.6", "20"], None, [None, None]]
    update(table, 1, one, two)
    assert frame(cursor, table, health=b"1") == {"stamp": 7, "listings": [], "quotes": [], "gone": [], "sections": {}}
    for price in ("0.41", "0.42", "0.43"):
        one.bid(price)
        update(table, 2, one)
    late = frame(cursor, table, health=b"2")
    assert late["quotes"] == [[1, "live", ["0.43", "1"], ["0.6", "20"], None, [None, None]]]
    assert (late["listings"], late["gone"], late["sections"]) == ([], [2], {"health": 2})


def test_a_row_goes_stale_without_any_message_and_its_history_breaks_at_once():
    table, held = MarketTable(), Held()
    update(table, 0, held)
    held.connected = False
    update(table, 10, held)
    row = table.rows[held.market]
    assert row.quote.status == "stale"
    held.connected = True
    update(table, 2000, held)
    live = ("0.4", "0.6", "0.4", "0.6")
    assert list(row.points) == [(0, live), (10, ()), (2000, live)]


def test_a_price_that_changes_between_samples_is_recorded_at_the_next():
    table, held = MarketTable(), Held()
    update(table, 0, held)
    held.bid("0.45")
    for now_ms in (200, 1000, 5000):
        update(table, now_ms, held)
    assert [(at, prices[0]) for at, prices in table.rows[held.market].points] == [(0, "0.4"), (1000, "0.45")]


def test_history_is_bounded():
    table, held = MarketTable(), Held()
    for step in range(MAX_POINTS + 50):
        held.bid("0.5", str(step % 2))
        update(table, 1000 * step, held)
        table.rows[held.market].add_trade(held.source.trade(step), 1000 * step)
    row = table.rows[held.market]
    assert (len(row.points), len(row.trades)) == (MAX_POINTS, MAX_TRADES)


def test_a_run_of_gaps_does_not_push_the_trades_out():
    table, held = MarketTable(), Held()
    update(table, 0, held)
    row = table.rows[held.market]
    row.add_trade(held.source.trade(1), 0)
    for _ in range(2 * MAX_TRADES):
        row.add_gap("disconnected")
    update(table, 1, held)
    assert (len(row.trades), row.trades[-1], row.quote.last) == (2, GapEntry("disconnected"), "0.07")


def test_a_market_is_shown_by_its_id_until_its_record_comes():
    table, cursor, held = MarketTable(), FrameEncoder(), Held()
    held.book.record = None
    update(table, 0, held)
    assert frame(cursor, table)["listings"][0]["slug"] == held.market
    held.book.record = held.source.record
    update(table, 1, held)
    assert frame(cursor, table)["listings"][0]["question"] == "Market 1?"


def test_a_change_needs_a_live_book_at_both_ends():
    table, held, seen = MarketTable(), Held(), {}
    for second in range(400):
        held.connected = not 100 <= second < 110
        held.bid("0.5", str(int(second >= 30)))
        update(table, 1000 * second, held)
        seen[second] = table.rows[held.market].quote.changes
    assert [seen[second] for second in (59, 60, 90, 105, 165, 329, 330)] == [
        (None, None),
        ("0.05", None),
        ("0", None),
        (None, None),
        (None, None),
        ("0", "0.05"),
        ("0", "0"),
    ]
