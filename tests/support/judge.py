"""Judges the limits by a wallet's confirmed trades and payouts alone. It shares no code with the ledger.

Where a figure needs the cost of shares, it takes the lowest price that was ever paid for them, so that it holds for any
fair way of keeping accounts.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

ZERO = Decimal(0)
ROUNDING = Decimal("0.001")


class Token(NamedTuple):
    event: str
    market: str
    is_first: bool
    """It is Yes, in a neg-risk event."""

    @property
    def other(self):
        return self._replace(is_first=not self.is_first)

    def pays(self, winner):
        """`winner` is the one market of the event whose first outcome wins, or None."""
        return (self.market == winner) == self.is_first


def _amounts():
    return defaultdict(Decimal)


@dataclass
class _Holder:
    cash: Decimal = ZERO
    shares: dict = field(default_factory=_amounts)
    cheapest: dict = field(default_factory=dict)
    earlier: dict = field(default_factory=_amounts)
    """The shares that are left of those held at midnight."""
    cash_today: dict = field(default_factory=_amounts)
    """By event, from the shares bought today."""
    earlier_result: dict = field(default_factory=_amounts)
    """By event, from the earlier shares that were sold or paid today."""
    worst_at_midnight: Decimal = ZERO
    unavoidable: list = field(default_factory=list)
    """When closing a position or a payout raised today's loss, and by how much."""

    def tokens(self, event):
        return [token for token in self.shares if token.event == event]

    def events(self):
        return {token.event for token in self.shares}

    def results(self, event):
        return [None, *{token.market for token in self.tokens(event)}]

    def cost(self, event=None):
        return sum(size * self.cheapest[token] for token, size in self.shares.items() if event in (None, token.event))

    def worst_wealth(self):
        def worth(event, winner):
            return sum(self.shares[token] * token.pays(winner) for token in self.tokens(event))

        return self.cash + sum(min(worth(event, winner) for winner in self.results(event)) for event in self.events())

    def loss_today(self):
        return max(ZERO, sum(map(self._loss_in, self.events())))

    def _loss_in(self, event):
        tokens, losses, losses_alone = self.tokens(event), [], []
        for winner in self.results(event):
            today = self.cash_today[event] + sum((self.shares[t] - self.earlier[t]) * t.pays(winner) for t in tokens)
            unsold = sum(self.earlier[token] * (token.pays(winner) - self.cheapest[token]) for token in tokens)
            losses_alone.append(-today)
            losses.append(-today - self.earlier_result[event] - max(ZERO, unsold))
        return max(*losses, min(ZERO, max(losses_alone)))

    def move(self, token, shares, cash):
        self.cash += cash
        if shares > 0:
            self.cheapest[token] = min(self.cheapest.get(token, 1), -cash / shares)
        self.shares[token] += shares
        from_earlier = max(ZERO, self.earlier[token] - max(self.shares[token], ZERO))
        their_cash = cash * from_earlier / -shares if from_earlier else ZERO
        self.earlier[token] -= from_earlier
        self.earlier_result[token.event] += their_cash - from_earlier * self.cheapest[token]
        self.cash_today[token.event] += cash - their_cash


class WalletJudge:
    """`limits` has the mode's under None, and an account's own under its name. Each is a dictionary."""

    def __init__(self, limits, budgets, notice_secs):
        """`notice_secs` is the longest that the trader may take to learn of a trade or a payout."""
        self.limits, self.budgets, self._notice_secs = limits, budgets, notice_secs
        self.holders = defaultdict(_Holder)
        self._spent = _amounts()
        self.deepest = ZERO
        self.sold_earlier = 0

    def midnight(self, heard_late=()):
        """`heard_late` are purchases whose confirmation the trader has yet to hear. They belong to the new day."""
        for account, token, shares, cash in heard_late:
            self.holders[account].shares[token] -= shares
            self.holders[account].cash -= cash
        for holder in self.holders.values():
            holder.earlier = defaultdict(Decimal, {token: max(size, ZERO) for token, size in holder.shares.items()})
            holder.cash_today, holder.earlier_result, holder.unavoidable = _amounts(), _amounts(), []
            holder.worst_at_midnight = holder.worst_wealth()
        for account, token, shares, cash in heard_late:
            self.holders[account].move(token, shares, cash)

    def trade(self, account, order, token, shares, cash, *, placed_at, now):
        """A confirmed trade has added `shares` and `cash` to the wallet."""
        holder = self.holders[account]
        net = holder.shares.get(token, ZERO) - holder.shares.get(token.other, ZERO)
        closes = abs(net + shares) + abs(shares) == abs(net)
        before, earlier = holder.loss_today(), holder.earlier[token]
        holder.move(token, shares, cash)
        self.sold_earlier += holder.earlier[token] < earlier
        self._spent[order] -= cash
        if closes:
            holder.unavoidable.append((now, max(ZERO, holder.loss_today() - before)))
        opens_risk = not closes and holder.loss_today() > before
        for name in (account, None):
            self._check(name, account, order, token.event, placed_at if opens_risk else None)
        assert holder.cash >= -self.budgets.get(account, 10**9) - ROUNDING, f"{account} has passed its budget"

    def convert(self, account, name, token, pairs, now):
        """A split has added that many pairs of the token's market to the wallet, or a merge has taken them."""
        holder = self.holders[account]
        before = holder.loss_today()
        for each in (token, token.other):
            holder.move(each, pairs, -pairs / 2)
        holder.unavoidable.append((now, max(ZERO, holder.loss_today() - before)))
        if pairs > 0:
            self._spent[name] += pairs
            for owner in (account, None):
                self._check(owner, account, name, token.event, None)
        assert holder.cash >= -self.budgets.get(account, 10**9) - ROUNDING, f"{account} has passed its budget"

    def pay(self, payouts, now):
        """`payouts` has what a share of each token of one event pays."""
        for holder in self.holders.values():
            before = holder.loss_today()
            for token in [token for token in payouts if holder.shares.get(token)]:
                holder.move(token, -holder.shares[token], holder.shares[token] * payouts[token])
            holder.unavoidable.append((now, max(ZERO, holder.loss_today() - before)))

    def _check(self, name, account, order, event, placed_at):
        limits = self.limits.get(name, {})
        holders = list(self.holders.values()) if name is None else [self.holders[account]]
        figures = [
            ("max_trade_cost", self._spent[order]),
            ("max_event_cost", sum(holder.cost(event) for holder in holders)),
            ("max_total_cost", sum(holder.cost() for holder in holders)),
            ("max_daily_loss", sum(max(ZERO, each.worst_at_midnight - each.worst_wealth()) for each in holders)),
        ]
        if placed_at is not None:  # a loss that came after the order could not stop it
            later = sum(loss for each in holders for at, loss in each.unavoidable if at > placed_at - self._notice_secs)
            figures.append(("max_daily_loss", sum(holder.loss_today() for holder in holders) - later))
        for limit, figure in figures:
            if limit in limits:
                assert figure <= limits[limit] + ROUNDING, f"{limit} of {name or 'the mode'} is passed: {figure:.2f}"
                if limit == "max_daily_loss":
                    self.deepest = max(self.deepest, figure / limits[limit])


LOOSE = {"max_trade_cost": 400, "max_event_cost": 2000, "max_total_cost": 4000, "max_daily_loss": 2000}
TIGHT = {"max_trade_cost": 15, "max_event_cost": 45, "max_total_cost": 70, "max_daily_loss": 35}


def draw_limits(rng, account):
    """The mode's limits, and one account's own settings. One rule binds, or several, so that each is seen alone."""
    mode, own = dict(LOOSE), {}
    for _ in range(rng.choice([1, 1, 1, 3])):
        name = rng.choice([*TIGHT, "max_daily_loss", "max_daily_loss", "budget"])
        if name == "budget":
            own["budget"] = 50
        else:
            rng.choice([mode, mode, own])[name] = TIGHT[name]
    return mode, {account: own}


def judge_of(mode, accounts, notice_secs):
    budgets = {name: own["budget"] for name, own in accounts.items() if "budget" in own}
    return WalletJudge({None: mode, **accounts}, budgets, notice_secs)
