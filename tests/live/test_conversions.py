"""Merges, splits and redemptions through real processes and the real SDK. Money is judged by the simulator's wallet."""

import contextlib
import json
from decimal import Decimal

import psutil
import pytest

from polybus.client import RequestError, Unavailable, connect
from polybus.wire.history import GET_HISTORY, HistoryPage, HistoryRequest
from polybus.wire.live import GET_WALLET, REDEEM, Redemptions, Wallet
from tests.live.cluster import LiveCluster
from tests.live.trading_rig import STILL_VENUE, holds, once_taken
from tests.support.cluster import FEED
from tests.support.waiting import until

VALUES = STILL_VENUE | {
    "live.accounts": ["bot"],
    "sim.markets": 24,
    "sim.quirks": False,
    "sim.close_delay_secs": 0,
    "trader.settle_check_secs": 1,
}
PAUSING = "tests.live.pausing"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, left_loopback):
    with LiveCluster(tmp_path_factory.mktemp("conversions"), VALUES) as cluster:
        cluster.start(*FEED)
        cluster.start("trader", "trader", module=PAUSING)
        yield cluster


async def with_pairs(rig, pairs):
    account, book = await rig.account(), await rig.book()
    await once_taken(lambda: account.split(book, pairs), "relayer_unavailable", "not_enough_cash")
    await holds(account, book[0], pairs)
    return account, book


async def ended(rig, book, kind):
    """How the account's conversions of this kind in the market have ended, by the history."""
    page = await rig.client.request(GET_HISTORY, HistoryRequest(table="conversions"), HistoryPage)
    found = (row.conversion for row in page.rows)
    return [(each.state, each.cash, each.outside) for each in found if (each.market, each.kind) == (book.market, kind)]


async def assert_ledger_equals_wallet(rig, account):
    async def are_equal():
        report, wallet = await account.report(), await rig.wallet()
        in_wallet = Decimal(wallet["cash"]) - rig.cluster.settings.sim.wallet_cash
        return not report.conversions and report.cash - report.due - report.budget == in_wallet

    await until(are_equal, 60, "the ledger to equal the wallet")
    assert await rig.halt_reason() is None
    assert {each["submitted"] for each in (await rig.wallet())["transactions"]} == {1}


async def resolve(rig, account, book):
    await rig.cluster.sim("resolve", market=book.market, winner=0)
    await until(lambda: account.due, 60, "winnings")


async def test_winnings_are_due_until_the_command_redeems_them(rig):
    account, book = await with_pairs(rig, 30)
    await account.merge(book, 10)
    await holds(account, book[0], 20)
    await resolve(rig, account, book)
    report = await account.report()
    assert (report.due, report.available) == (20, report.cash - 20)
    assert "not redeemed yet: $20" in await rig.succeeds("wallet")
    [redemption] = json.loads(await rig.succeeds("redeem", "--json"))["conversions"]
    assert (redemption["state"], redemption["cash"], redemption["transaction"][:2]) == ("confirmed", "20", "0x")
    await assert_ledger_equals_wallet(rig, account)
    assert account.due == 0 and "No account has winnings" in await rig.succeeds("redeem")
    assert (await rig.succeeds("fills", "--conversions", "--csv")).count(book.slug) == 3


async def test_what_the_owner_converts_on_the_website_is_booked_with_no_halt(rig):
    account, book = await with_pairs(rig, 30)
    await rig.cluster.sim("merge_by_hand", wallet=rig.address, market=book.market, size="12")
    await holds(account, book[0], 18)
    await resolve(rig, account, book)
    await rig.cluster.sim("redeem_by_hand", wallet=rig.address, market=book.market)
    await until(lambda: not account.due, 30)
    await assert_ledger_equals_wallet(rig, account)
    assert await ended(rig, book, "merge") + await ended(rig, book, "redeem") == [
        ("confirmed", 12, True),
        ("confirmed", 18, True),
    ]

    other = await rig.book()
    await rig.cluster.sim("split_by_hand", wallet=rig.address, market=other.market, size="25")

    async def booked():
        page = await rig.client.request(GET_HISTORY, HistoryRequest(table="adjustments"), HistoryPage)
        return [row.cash for row in page.rows if row.kind == "outside_split"]

    assert await until(booked, 30) == [-25]
    await rig.transfer(25)
    await assert_ledger_equals_wallet(rig, account)
    assert not any(
        "missing from the wallet" in line["message"] for each in rig.traders for line in rig.cluster.logs(each)
    )


async def kill_at(rig, step, action):
    """The leader is killed with -9 at that step, and a standby takes over."""
    leader, _ = await rig.leader_and_standby()
    (rig.cluster.folder / step).touch()
    await action()
    await until(lambda: psutil.Process(leader.pid).status() == psutil.STATUS_STOPPED, 30, step)
    leader.kill()
    rig.cluster.start("trader", module=PAUSING)
    await rig.cluster.ready(rig.client)


STEPS = ["transaction-stored", "transaction-posted", "transaction-id-stored", "transaction-mined"]


@pytest.mark.parametrize("step", STEPS)
async def test_a_trader_that_is_killed_in_a_merge_and_in_a_redemption_sends_neither_twice(rig, step):
    account, book = await with_pairs(rig, 30)
    await kill_at(rig, step, lambda: account.merge(book, 10))
    await assert_ledger_equals_wallet(rig, account)
    was_sent = step != "transaction-stored"
    assert await ended(rig, book, "merge") == [("confirmed" if was_sent else "failed", 10, False)]
    assert await rig.shares(book[0]) == account.position(book[0]) == (20 if was_sent else 30)

    await resolve(rig, account, book)
    await kill_at(rig, step, lambda: ask_to_redeem(rig))
    await until(lambda: not account.due, 60)
    await assert_ledger_equals_wallet(rig, account)
    states = [state for state, _, _ in await ended(rig, book, "redeem")]
    assert states == (["confirmed"] if was_sent else ["failed", "confirmed"])


async def ask_to_redeem(rig):
    await until(lambda: can_convert(rig), 30)
    async with connect(rig.cluster.nats.url, user="polybus", password=rig.cluster.passwords["polybus"]) as operator:
        with contextlib.suppress(Unavailable):  # the trader does not live to answer
            await operator.request(REDEEM, None, Redemptions, timeout=0.5, once=True)


async def can_convert(rig):
    return (await rig.client.request(GET_WALLET, None, Wallet)).conversion_refusal is None


async def test_without_a_relayer_key_conversions_are_refused_with_the_remedy_and_orders_work(rig):
    for trader in rig.traders:
        trader.kill()
    rig.cluster.values.pop("live.relayer_key_file")
    rig.cluster.start("trader")
    await rig.cluster.ready(rig.client)
    account, book = await rig.account(), await rig.book()
    with pytest.raises(RequestError, match=r"Settings > API Keys.*live\.relayer_key_file"):
        await account.split(book, 10)
    refused = await rig.cluster.command("redeem")
    assert refused.returncode == 1 and "live.relayer_key_file" in refused.stderr
    await once_taken(lambda: account.buy(book[0], size=10, price="0.5"), "not_enough_cash")
    await holds(account, book[0], 10)
