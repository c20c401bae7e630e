"""The live schedules, with merges, splits and redemptions that are lost, late or fail, and with others made by hand.

python -m tests.live.conversion_schedules 1000        # or FIRST COUNT

A signature is valid for ten seconds here. Only the ledger can say whose pairs a merge by hand took, so the schedules
that have such merges have one live bot.
"""

import sys
from decimal import Decimal
from unittest.mock import patch

from polybus.polymarket.trading import transaction_tracker
from polybus.wire.accounts import Convert
from polybus.wire.errors import RequestError
from polybus.wire.history import ConversionRow
from tests.live import schedules
from tests.live.orders import record_of
from tests.live.schedules import BOTS, STEP_MS, World, judged_token

FAULTS = [
    ("late_transaction", [None]),
    ("fail_transaction", ["failed", "invalid"]),
    ("relayer_error", ["rate_limited", "server_error", "busy"]),
    ("relayer_row", ["blank", "unknown_state", "new_fields"]),
]
LONGEST_END_MS = 120_000
DEPOSIT_MS = 10_000
HOUR_MS = 3_600_000


class ConversionWorld(World):
    command, no_relayer, valid_secs = "tests.live.conversion_schedules", None, 10

    def __init__(self, seed):
        super().__init__(seed)
        self.merges_by_hand = seed % 2 == 1
        self.bots = BOTS[:1] if self.merges_by_hand else BOTS
        self.sent, self.accepted = set(), {}
        if self.random.random() < 0.2:
            self.venue.set_auto_redeem(self.random.uniform(0.1, 5))

    def run(self):
        with patch.multiple(transaction_tracker, VALID_SECS=self.valid_secs, CLOCK_SECS=1, PATIENCE_SECS=6):
            return super().run()

    def note_transaction(self, name):
        """Returns the conversions that it carries."""
        state = self.trader.engine.ledger.state
        conversions = [state.conversions[each].conversion for each in state.transactions[name].conversions]
        for conversion in conversions:
            assert conversion.id not in self.sent, f"{conversion.id} was sent twice"
            self.sent.add(conversion.id)
        return conversions

    def _act(self):
        super()._act()
        by_hand = [(12, self._merge_by_hand), (4, self._redeem_by_hand), (2, self._split_by_hand), (4, self._resolve)]
        weights, actions = zip(
            *by_hand, (50, self._convert), (12, self._break_relayer), (920, lambda: None), strict=True
        )
        try:
            self.random.choices(actions, weights)[0]()
        except RequestError as refusal:
            self.seen[refusal.code] += 1

    def _convert(self):
        rng, kind = self.random, self.random.choice(["merge", "split"])
        size = None if kind == "merge" and rng.random() < 0.5 else Decimal(rng.randint(1, 3000)) / 100
        account = rng.choice(self.bots)
        market = self._with_most_pairs(account) if kind == "merge" else rng.choice(self.favourites)
        if self.trader.alive and market.winner is None:
            request = Convert(account=account, client_id=str(rng.randrange(200)), market=market.id, size=size)
            self.trader.engine.convert(kind, request, record_of(market))

    def _free_pairs(self, account, market):
        return min(self.trader.engine.limits.free_shares(account, record_of(market), token) for token in market.tokens)

    def _with_most_pairs(self, account):
        return max(self.favourites, key=lambda market: self._free_pairs(account, market))

    def _break_relayer(self):
        kind, variants = self.random.choice(FAULTS)
        fields = {"variant": self.random.choice(variants), "count": self.random.randint(1, 3)}
        self.venue.inject(kind, secs=8, ms=self.random.uniform(0, 14_000), **fields)

    def _offer_basket(self):
        if not self.merges_by_hand:
            super()._offer_basket()

    def _resolve(self):
        """Not under a merge or a split, which the judge would have to wait for."""
        under_way = self.wallet in self.venue.relayer.in_flight or self.trader.engine.ledger.conversions.open()
        if not under_way:
            super()._resolve()

    def _by_hand(self, action, *arguments):
        if self.loses_money_at_ms or self.money_is_missing:
            return False
        try:
            action(self.wallet.address, *arguments)
        except ValueError:
            return False
        self.seen[action.__name__] += 1
        return True

    def _merge_by_hand(self):
        """Of pairs that nothing of the bot's is using."""
        market = self._with_most_pairs(BOTS[0])
        if not (self.merges_by_hand and self.trader.alive and market.winner is None):
            return
        if (size := round(self._free_pairs(BOTS[0], market) * Decimal("0.9"), 2)) > 1 and self._by_hand(
            self.venue.merge_by_hand, market.id, str(size)
        ):
            self.judge.convert(BOTS[0], "", judged_token(market, 0), -size, self.network.now / 1000)

    def _redeem_by_hand(self):
        if self._resolved:
            self._by_hand(self.venue.redeem_by_hand, self.random.choice(self._resolved).market)

    def _split_by_hand(self):
        """While the venue's list of activity can be read in time."""
        others = self._trading(each for each in self.markets.values() if not (each.neg_risk or each in self.favourites))
        if others and self.wallet.cash > 4500 and not self.loss:
            self._by_hand(self.venue.split_by_hand, self.random.choice(others).id, "30")

    def _judge_trades(self):
        super()._judge_trades()
        for transaction in [each for each in self.accepted if each.state == "STATE_CONFIRMED"]:
            for each in (each for each in self.accepted.pop(transaction) if each.kind != "redeem"):
                token = judged_token(self.markets[each.market], 0)
                self.judge.convert(each.account, f"split {each.id}", token, -each.cash, self.network.now / 1000)

    def _calm_down(self):
        super()._calm_down()
        ledger = self.trader.engine.ledger
        for _ in range(LONGEST_END_MS // STEP_MS):
            if not (ledger.conversions.open() or any(account.due for account in ledger.state.accounts.values())):
                break
            self.trader.engine.converter.redemption.ask(self.trader.now_us())
            self._pass_time()
        for _ in range(10_000 // STEP_MS):
            self._pass_time()
        self._await_deposits()

    def _await_deposits(self):
        """Conversions can have hidden one until now, and a failed sale hides its own amount for an hour."""
        ledger = self.trader.engine.ledger
        has_failed_fill = any(fill.status == "failed" for fill in ledger.pending_fills())
        for _ in range((DEPOSIT_MS + has_failed_fill * HOUR_MS) // STEP_MS):
            if ledger.state.wallet.cash >= self.wallet.cash - Decimal("0.01"):
                break
            self._pass_time()

    def _check_end(self):
        super()._check_end()
        state = self.trader.engine.ledger.state
        assert not state.conversions and not state.transactions, "a conversion has not ended"
        assert not any(account.due for account in state.accounts.values()), "winnings are still due"
        assert state.wallet.cash == self.wallet.cash or self.outside_cash
        ended = [row.conversion for row in state.unarchived if isinstance(row, ConversionRow)]
        # Pairs that were merged by hand just before the result are booked as redeemed.
        booked = sum(each.cash for each in ended if each.kind != "split" and each.state == "confirmed")
        moved = self.venue.chain.totals(self.wallet)
        assert booked == moved["merge"] + moved["redeem"], "the history lacks a conversion, or has one twice"
        self.seen.update(f"{'outside ' * each.outside}{each.kind} {each.reason or each.state}" for each in ended)
        unknown = (each.conversion for each in self.announced if getattr(each, "conversion", None))
        self.seen["unknown conversions"] += sum(each.state == "unknown" for each in unknown)


def run(seeds):
    return schedules.run(seeds, ConversionWorld)


if __name__ == "__main__":
    first, count = map(int, ["0", *sys.argv[1:]][-2:])
    print(dict(run(range(first, first + count))))
