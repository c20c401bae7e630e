"""Real processes and the real SDK, trading on the simulator."""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys
from decimal import Decimal

import nats
import pytest

from polybus.wire import subjects
from polybus.wire.accounts import (
    CANCEL,
    OPEN_ACCOUNT,
    PLACE,
    AccountReport,
    Cancelling,
    CancelOrders,
    OpenAccount,
    Order,
    PlaceOrder,
)
from polybus.wire.errors import RequestError
from polybus.wire.live import GET_WALLET, Wallet
from polybus.wire.orders import GET_LEDGER, LedgerReport, LedgerRequest
from tests.live.cluster import LiveCluster
from tests.support.cluster import ROOT
from tests.support.waiting import until

VALUES = {
    "live.accounts": ["maker", "bot"],
    "live.strategies": ["no_basket"],
    "live.unknown_wait_secs": 2,
    "strategies.enabled": ["no_basket"],
    "sim.markets": 16,
    "sim.neg_risk_events": 1,
    "sim.rate": 60,
    "sim.series": ["btc-updown-5m"],
    "sim.series_period_secs": 10**8,  # no window ends during the tests
    "follow.series": ["btc-updown-5m"],
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, left_loopback):
    with LiveCluster(tmp_path_factory.mktemp("live"), VALUES) as cluster:
        cluster.start_all()
        yield cluster


@pytest.fixture
async def client(cluster):
    async with cluster.bot() as client:
        await cluster.ready(client)
        await client.request(OPEN_ACCOUNT, OpenAccount(account="bot", cancel_after_secs=None), AccountReport)
        yield client


async def still_markets(cluster, client, count):
    """Single markets without a taker delay, whose books stand at 0.4 and 0.5."""
    markets = [each for each in await cluster.sim("markets") if not each["neg_risk"] and not each["series"]]
    markets = [each for each in markets if not (await client.find(each["slug"])).taker_delay_ms][:count]
    for market in markets:
        await cluster.sim("set_rate", rate=0, market=market["market"])
        await cluster.sim("set_levels", market=market["market"], bids={"0.4": "500"}, asks={"0.5": "500"}, replace=True)
        async with await client.follow(market["slug"]) as feed:
            await feed.book(market["slug"], timeout=60)
    return markets


def buy(client, market, name, price):
    where = {"market": market["market"], "token": market["tokens"][0]}
    request = PlaceOrder(account="bot", client_id=name, side="BUY", price=Decimal(price), size=Decimal(20), **where)
    return client.request(PLACE, request, Order)


async def open_states(cluster, client):
    return {order.client_id: order.state for order in (await cluster.live_accounts(client))["bot"].orders}


async def reaches(cluster, client, **states):
    async def reached():
        now = await open_states(cluster, client)
        return all(now.get(name) == state for name, state in states.items())

    await until(reached, what=states)


async def test_a_basket_is_traded_live_and_never_published_as_approved(cluster, client):
    listener = await nats.connect(cluster.nats.url, user="consumer", password=cluster.passwords["consumer"])
    heard = await listener.subscribe(subjects.order())
    await cluster.sim("plant", secs=30, shares="40")

    async def traded():
        account = (await cluster.live_accounts(client)).get("strategies-live")
        return account and len(account.positions) == 4

    await until(traded)
    await cluster.assert_journal_equals_venue(client)
    kinds = {json.loads((await heard.next_msg()).data)["type"] for _ in range(heard.pending_msgs)}
    assert "sent" in kinds
    assert "approved" not in kinds
    await listener.close()
    paper, live = [
        await client.request(GET_LEDGER, LedgerRequest(mode=mode), LedgerReport) for mode in ("paper", "live")
    ]
    assert (paper.has_live, paper.counts["approved"], paper.positions, len(live.positions)) == (True, 0, [], 4)


async def test_the_example_market_maker_trades_live_unchanged(cluster, client):
    argv = [sys.executable, "-m", "polybus.cli", "run", str(ROOT / "examples/market_maker.py")]
    bot = await asyncio.create_subprocess_exec(*argv, env=cluster.environ(), cwd=cluster.folder, stdout=subprocess.PIPE)
    window = next(each for each in await cluster.sim("markets") if each["series"])

    async def traded():
        assert bot.returncode is None
        await cluster.sim("trade", market=window["market"])
        account = (await cluster.live_accounts(client)).get("maker")
        return account and len(account.fills) >= 4

    try:
        await until(traded)
        bot.send_signal(signal.SIGINT)
        await bot.communicate()
    finally:
        with contextlib.suppress(ProcessLookupError):
            bot.kill()
    await cluster.assert_journal_equals_venue(client)


async def test_halt_says_what_the_venue_confirmed_and_an_operator_settles_the_rest(cluster, client):
    """It runs before any request is lost, since `halt` fails for as long as such an order could still arrive."""
    first, second = await still_markets(cluster, client, 2)
    await buy(client, first, "halted", "0.41")
    await reaches(cluster, client, halted="open")
    halted = await cluster.command("halt")
    assert halted.returncode == 0, halted.stderr
    assert "bot/halted: cancelled" in halted.stdout
    assert (await cluster.command("resume")).returncode == 0

    await cluster.sim("inject", kind="cancel_error", variant="lose_request")
    await cluster.sim("inject", kind="order_error", variant="lose_request", count=1)
    await buy(client, second, "lost", "0.41")
    await reaches(cluster, client, lost="unknown")
    with pytest.raises(RequestError, match="not known what became of bot/lost"):
        await buy(client, second, "blocked", "0.41")
    halted = await cluster.command("halt")
    assert halted.returncode == 1
    assert "bot/lost: NOT confirmed" in halted.stdout
    assert "rejected" in (await cluster.command("settle", "bot", "lost")).stdout
    await cluster.sim("heal")
    assert (await cluster.command("resume")).returncode == 0
    assert await open_states(cluster, client) == {}


async def test_a_trader_is_killed_with_an_order_at_each_step_of_its_life(cluster, client):
    markets = await still_markets(cluster, client, 6)
    for name in "resting", "cancelling":
        await buy(client, markets[0], name, "0.41")
    await buy(client, markets[1], "partial", "0.45")
    await reaches(cluster, client, resting="open", cancelling="open", partial="open")
    for market in markets[2:5]:  # the SDK now knows these markets, but not the last
        await buy(client, market, f"first-{market['market'][-6:]}", "0.3")
    await cluster.sim("set_levels", market=markets[1]["market"], asks={"0.45": "7"})
    await reaches(cluster, client, partial="partly_filled", **{f"first-{markets[4]['market'][-6:]}": "open"})

    async def has_struck(fault):
        return fault["id"] not in [each["id"] for each in (await cluster.sim("stats"))["faults"]]

    async def stopped_at(kind, variant, ms, request):
        fault = await cluster.sim("inject", kind=kind, variant=variant, ms=ms, count=1)
        await request
        await until(lambda: has_struck(fault))

    await cluster.sim("inject", kind="user_event", after=1)  # from the next trade on, the trader hears nothing
    await cluster.sim("inject", kind="read_error", variant="slow", ms=5000)
    await stopped_at("fail_settlement", "for_good", 0, buy(client, markets[2], "failing", "0.5"))
    await stopped_at("order_error", "lose_reply", 5000, buy(client, markets[2], "filled-unheard", "0.5"))
    await stopped_at("order_error", "lose_reply", 5000, buy(client, markets[3], "resting-unheard", "0.42"))
    await stopped_at("order_error", "lose_request", 5000, buy(client, markets[3], "never-arrives", "0.5"))
    cancel = client.request(CANCEL, CancelOrders(account="bot", client_id="cancelling"), Cancelling)
    await stopped_at("cancel_error", "lose_request", 5000, cancel)
    await stopped_at("order_error", "slow", 1500, buy(client, markets[4], "on-its-way", "0.5"))
    await buy(client, markets[5], "unsigned", "0.5")
    cluster.running["trader"][-1].kill()
    await cluster.sim("heal")
    cluster.start("trader")
    await cluster.ready(client)

    async def repeated(market, name, price):
        return await buy(client, markets[market], name, price)

    ends = {
        (0, "cancelling", "0.41"): ("cancelled", 0),
        (2, "filled-unheard", "0.5"): ("filled", 20),
        (3, "never-arrives", "0.5"): ("rejected", 0),
        (4, "on-its-way", "0.5"): ("filled", 20),
        (5, "unsigned", "0.5"): ("rejected", 0),
    }
    await reaches(cluster, client, **dict.fromkeys(["resting-unheard", *(name for _, name, _ in ends)]))
    # If the lack of heartbeats has cancelled it by now, nothing shows that it was ever placed.
    assert (await repeated(3, "resting-unheard", "0.42")).state in ("cancelled", "rejected")
    assert {key: ((order := await repeated(*key)).state, order.filled) for key in ends} == ends
    await client.request(CANCEL, CancelOrders(account="bot"), Cancelling)
    await cluster.assert_journal_equals_venue(client)
    assert [(await repeated(*key)).filled for key in ((2, "failing", "0.5"), (1, "partial", "0.45"))] == [0, 7]
    assert not (await client.request(GET_LEDGER, None, LedgerReport)).halted


async def test_missing_shares_halt_trading_and_the_key_is_shown_nowhere(cluster, client):
    [market] = await still_markets(cluster, client, 1)
    await buy(client, market, "held", "0.5")
    await cluster.assert_journal_equals_venue(client)
    outputs = await asyncio.gather(
        *(cluster.command(*each) for each in (["doctor", "--trading"], ["wallet"], ["config"]))
    )
    assert [each.returncode for each in outputs] == [0, 0, 0], outputs
    assert "LIVE" in outputs[1].stdout
    [address] = await cluster.sim("wallets")
    await cluster.sim("transfer", wallet=address, amount="-20", token=market["tokens"][0])

    async def halt_reason():
        return (await client.request(GET_LEDGER, None, LedgerReport)).halt_reason

    assert "shares of token" in await until(halt_reason)
    trader = cluster.running["trader"][-1]
    assert (await cluster.samples(trader, "trader_discrepancies"))[0].value == 1
    shown = [each.stdout + each.stderr for each in outputs] + [
        path.read_text() for path in cluster.folder.glob("*.log")
    ]
    shown += [(await cluster.get(trader, route))[1] for route in ("/metrics", "/stats")]
    shown += [path.read_text(errors="replace") for path in cluster.folder.glob("appendonly*/*")]
    assert cluster.settings.live.key_file.read_text() not in "".join(shown).lower()


async def test_an_ingestor_of_another_venue_stops_live_orders(cluster, client):
    [market] = await still_markets(cluster, client, 1)
    assert (await cluster.command("reconcile", "--accept")).returncode == 0
    cluster.start("ingestor", values={"exchange_config.connections.ws_url": "ws://127.0.0.1:9/ws/market"})

    async def refusal():
        return (await client.request(GET_WALLET, None, Wallet)).refusal

    assert "uses ws://127.0.0.1:9/ws/market" in await until(refusal)
    with pytest.raises(RequestError, match="uses ws:"):
        await buy(client, market, "mixed", "0.41")


async def test_a_live_trader_does_not_start_on_an_open_nats(cluster, nats_url):
    trader = cluster.start("trader", values={"nats_url": nats_url})
    assert await asyncio.to_thread(trader.wait, 60) == 1
    assert "anonymous" in next(line["cause"] for line in cluster.logs(trader) if line["message"] == "cannot start")
