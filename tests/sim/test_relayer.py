"""The relayer and the chain, without signatures or I/O."""

from decimal import Decimal

import pytest

from polybus.sim import control
from polybus.sim.chain import SimCall
from polybus.sim.wallets import OrderRefused
from tests.sim.user import User


class Holder(User):
    def submit(self, kind, amount=0, **options):
        return self.venue.relayer.submit(self.wallet, [SimCall(kind, self.market.id, Decimal(amount))], **options)

    def mined(self, kind, amount=0):
        transaction = self.submit(kind, amount)
        self.wait(1)
        return transaction

    @property
    def held(self):
        return [self.wallet.held(asset) for asset in (None, *self.market.tokens)]


@pytest.fixture
def user():
    return Holder()


def test_the_wallet_changes_when_a_transaction_is_mined_and_the_cache_later(user):
    transaction = user.submit("split", 100)
    user.wait(0.299)
    assert (transaction.state, user.held) == ("STATE_EXECUTED", [1000, 0, 0])
    user.wait(0.002)
    assert (transaction.state, user.held, user.balance()) == ("STATE_CONFIRMED", [900, 100, 100], 1000)
    assert user.venue.chain.activity_rows(user.wallet) == []
    user.wait(0.6)
    [row] = user.venue.chain.activity_rows(user.wallet)
    assert (user.balance(), row["type"], row["usdc_size"]) == (900, "SPLIT", "100")


def test_a_repeat_with_a_fresh_nonce_executes_twice(user):
    user.submit("split", 10)
    with pytest.raises(OrderRefused, match="wallet busy"):
        user.submit("split", 10)
    user.wait(1)
    with pytest.raises(OrderRefused, match="nonce 0 does not match on-chain nonce 1"):
        user.submit("split", 10, nonce=0)
    user.mined("split", 10)
    shown = control.look(user.venue, "wallets", []).json()["0xwallet"]
    assert [(each["submitted"], each["executed"]) for each in shown["transactions"]] == [(3, 1), (1, 1)]
    assert shown["executed"] == {"merge": "0", "split": "20", "redeem": "0"}


@pytest.mark.parametrize(("kind", "amount"), [("merge", 1), ("split", 1001), ("redeem", 0)])
def test_a_call_that_reverts_undoes_its_whole_transaction(user, kind, amount):
    calls = [SimCall("split", user.market.id, Decimal("0.5")), SimCall(kind, user.market.id, Decimal(amount))]
    transaction = user.venue.relayer.submit(user.wallet, calls)
    user.wait(1)
    assert (transaction.state, user.held, user.venue.relayer.nonce(user.wallet)) == ("STATE_FAILED", [1000, 0, 0], 0)


@pytest.mark.parametrize(("late_secs", "state"), [(590, "STATE_CONFIRMED"), (610, "STATE_FAILED")])
def test_nothing_executes_after_its_deadline(user, late_secs, state):
    with pytest.raises(OrderRefused, match="deadline"):
        user.submit("split", 10, deadline_s=int(user.venue.now_ms / 1000) - 1)
    user.venue.inject("late_transaction", ms=late_secs * 1000)
    transaction = user.submit("split", 10)
    user.wait(700)
    assert transaction.state == state


def test_25_submissions_a_minute(user):
    for _ in range(25):
        user.mined("split", 1)
    with pytest.raises(OrderRefused) as refusal:
        user.submit("split", 1)
    user.wait(refusal.value.body["retry_after_seconds"])
    assert (refusal.value.status, user.mined("split", 1).state) == (429, "STATE_CONFIRMED")


@pytest.mark.parametrize("by_operator", [False, True])
def test_winnings_stay_shares_until_they_are_redeemed(user, by_operator):
    user.venue.split_by_hand("0xwallet", user.market.id, "30")
    user.venue.merge_by_hand("0xwallet", user.market.id, "10")
    user.venue.resolve(user.market.id, 1)
    user.wait(100)
    assert user.held == [980, 20, 20]
    if by_operator:
        user.venue.set_auto_redeem(1)
    else:
        user.venue.redeem_by_hand("0xwallet", user.market.id)
    user.wait(2)
    assert (user.held, user.venue.relayer.nonce(user.wallet)) == ([1000, 0, 0], 2 if by_operator else 3)
    assert [row["type"] for row in user.venue.chain.activity_rows(user.wallet)] == ["SPLIT", "MERGE", "REDEEM"]
