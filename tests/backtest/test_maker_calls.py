"""`quote`, `close`, `merge` and `split` as a bot meets them. Yes is bid at 0.4 and asked at 0.6, 30 shares each."""

from decimal import Decimal

import pytest

from polybus.backtest import backtest
from polybus.client import Ask, Bid, Conversion, Quoted, RequestError
from tests.backtest.recordings import begin, change, sale
from tests.support.cluster import ROOT
from tests.support.settings import make_settings

REWARDS = {"reward_min_size": "20", "reward_max_spread": "0.15", "reward_daily_rate": "144"}


@pytest.fixture
def play(tmp_path):
    """Runs `script(client, account, book)` to its end. At 30 s, 50 shares are sold at 0.4."""
    harness, worker = begin(tmp_path, **REWARDS)
    for second in range(1, 130):
        harness.hear(change(worker, asks=[("0.9", str(second))]), after=1)
        if second == 30:
            harness.hear(sale(worker, "0.4", "50"))
    harness.stop()

    def run(script, **account_options):
        ended = []

        async def main(client):
            book = await (await client.follow("market-1")).book()
            await client.sleep(0.02)  # until it has its levels
            await script(client, await client.account("bot", **account_options), book)
            ended.append(True)

        result = backtest(main, tmp_path, settings=make_settings())
        assert ended
        return result

    return run


def resting(account):
    return sorted((each.outcome, str(each.price), each.remaining) for each in account.open_orders())


def test_a_quote_keeps_what_matches_and_replaces_the_rest_without_another_call(play):
    async def script(client, account, book):
        first = await account.quote(book, [Bid(book["Yes"], "0.4", 20), Bid(book["No"], "0.3", 20)])
        for _ in range(5):
            assert await account.quote(book, [Bid(book["No"], 0.3, 20), Bid(book["Yes"], "0.40", 20)]) == Quoted()
            await client.sleep(0.1)
        moved = await account.quote(book, [Bid(book["Yes"], "0.4", 30), Bid(book["No"], "0.31", 20)])
        assert ([each.size for each in moved.placed], [each.outcome for each in moved.cancelled]) == ([10], ["No"])
        await client.sleep(1)
        assert resting(account) == [("No", "0.31", 20), ("Yes", "0.4", 10), ("Yes", "0.4", 20)]
        assert account.open_orders()[0].client_id == first.placed[0].client_id
        await account.quote(book, [])
        await client.sleep(1)
        assert resting(account) == []

    play(script)


def test_an_order_that_fills_under_its_cancel_is_not_replaced(play):
    async def script(client, account, book):
        await account.quote(book, [Bid(book["Yes"], "0.4", 20)])
        await client.sleep(29.9)
        await account.quote(book, [Bid(book["Yes"], "0.39", 20)])
        await client.sleep(10)
        assert (account.position(book["Yes"]), resting(account)) == (20, [])

    play(script)


def test_cancelling_all_also_drops_a_replacement_that_waits(play):
    async def script(client, account, book):
        for price in ("0.3", "0.31"):
            await account.quote(book, [Bid(book["Yes"], price, 20)])
        await account.cancel_all()
        await client.sleep(2)
        assert resting(account) == []

    play(script)


def test_a_refused_quote_is_returned_logged_once_and_retried_each_second(play, caplog):
    async def script(client, account, book):
        for _ in range(30):
            assert (await account.quote(book, [Bid(book["Yes"], "0.4", 100)])).refusal.code == "not_enough_cash"
            await client.sleep(0.1)
        assert (await account.quote(book, [Bid(book["Yes"], "0.4", 10)])).placed

    assert play(script, cash=10).refused == {"not_enough_cash": 3}
    assert caplog.text.count("is refused: not_enough_cash") == 1


@pytest.mark.parametrize(
    ("orders", "error"),
    [
        (lambda yes: [Bid(yes, "0.405", 20)], RequestError),
        (lambda yes: [Bid(yes, "0.4", 2)], RequestError),
        (lambda yes: [Bid(yes, "0.4", 20, time_in_force="FAK")], ValueError),
        (lambda yes: [Bid(yes, "0.4")], ValueError),
        (lambda yes: [Bid(yes, "0.4", -20)], ValueError),
        (lambda yes: [(yes, "0.4", 20)], TypeError),
    ],
)
def test_a_mistake_in_a_quote_is_raised(play, orders, error):
    async def script(client, account, book):
        with pytest.raises(error):
            await account.quote(book, orders(book["Yes"]))

    play(script)


def test_close_sells_a_small_position_even_from_under_an_ask_and_never_below_its_price(play):
    async def script(client, account, book):
        await account.split(book, "43.5")
        await client.sleep(6)
        await account.quote(book, [Ask(book["Yes"], "0.7", 40)])
        await account.close(book["Yes"], "0.41")
        await client.sleep(1)
        assert (account.position(book["Yes"]), resting(account)) == (Decimal("43.5"), [])
        await account.merge(book, 41)
        assert (await account.close(book["Yes"])).size == Decimal("2.5")
        await client.sleep(6)
        assert (account.position(book["Yes"]), await account.close(book["Yes"])) == (0, None)

    assert [(fill.side, fill.size, fill.price) for fill in play(script).fills] == [
        ("SELL", Decimal("2.5"), Decimal("0.4"))
    ]


def test_merges_and_splits_are_in_the_events_and_the_result(play):
    async def script(client, account, book):
        events, seen = (await client.follow("market-1")).events(account), []
        assert await account.merge(book) is None
        await account.split(book, 25)
        async for event in events:
            if isinstance(event, Conversion):
                seen.append((event.kind, event.state, account.cash, account.pairs(book)))
                if (event.kind, event.state) == ("split", "confirmed"):
                    await account.merge(book)
        assert seen == [
            ("split", "sent", 100, 0),
            ("split", "confirmed", 75, 25),
            ("merge", "sent", 75, 0),
            ("merge", "confirmed", 100, 0),
        ]

    result = play(script, cash=100)
    assert ([each.cash for each in result.conversions], result.profit) == ([-25, 25], 0)


def test_rewards_are_estimated_beside_the_profit(play):
    async def script(client, account, book):
        assert [book["No"].would_score(*order) for order in (("0.4", 20), ("0.4", 19), ("0.35", 20))] == [
            True,
            False,
            False,
        ]
        await account.quote(book, [Bid(book["No"], "0.4", 90)])
        await client.sleep(125)

    result = play(script)
    assert (result.estimates.rewards, result.profit) == (Decimal("0.1"), 0)


def test_the_maker_over_many_markets_trades_and_keeps_to_its_inventory(tmp_path):
    harness, worker = begin(tmp_path)
    harness.hear(change(worker, [("0.48", "30")], [("0.52", "30")]))
    for second in range(60):
        trade = sale(worker, "0.4", "50") if second % 4 else worker.trade("0.6", "50")
        harness.hear(change(worker, asks=[("0.9", str(second + 1))]), trade, after=0.5)
    harness.stop()
    result = backtest(ROOT / "examples/many_markets_maker.py", tmp_path, settings=make_settings())
    unpaired = [0]
    for fill in result.fills:
        unpaired.append(unpaired[-1] + (fill.size if fill.outcome == "Yes" else -fill.size))
    assert max(unpaired) == 60 and len(result.conversions) > 3 and result.realised > 0
