"""What splits, merges and redemptions do to a wallet, and what the chain and the Data API then say of it."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Literal, NamedTuple

import msgspec

from polybus.runtime.config.sim import SimSettings
from polybus.sim.balances import Balances
from polybus.sim.book import size_text
from polybus.sim.catalogue import SimCatalogue, SimMarket, digest
from polybus.sim.faults import Faults
from polybus.sim.timeline import Timeline
from polybus.sim.wallets import ZERO, Json, SimWallet

CallKind = Literal["merge", "split", "redeem"]
CALL_KINDS: tuple[CallKind, ...] = ("merge", "split", "redeem")


class Reverted(Exception):
    """A transaction fails, and changes nothing."""


class SimCall(NamedTuple):
    kind: CallKind
    market: str
    amount: Decimal = ZERO
    """The pairs to merge or to split. A redemption takes the whole balance, unless it names an `outcome`."""
    outcome: int | None = None
    """A `v2` redemption takes `amount` shares of this outcome."""


class Executed(NamedTuple):
    """A call that has changed a wallet."""

    kind: CallKind
    market: SimMarket
    cash: Decimal
    shares: tuple[Decimal, Decimal]
    """This and `cash` are what the wallet gained."""
    hash: str
    ms: int


class Holdings(msgspec.Struct):
    cash: Decimal
    shares: dict[str, Decimal]
    block_ms: int


class SimChain:
    def __init__(
        self,
        settings: SimSettings,
        timeline: Timeline,
        catalogue: SimCatalogue,
        balances: Balances,
        faults: Faults,
    ) -> None:
        self._settings, self._timeline, self._catalogue = settings, timeline, catalogue
        self._balances, self._faults = balances, faults
        self._numbers = itertools.count(1)
        self.executed: defaultdict[SimWallet, list[Executed]] = defaultdict(list)

    def execute(self, wallet: SimWallet, calls: Sequence[SimCall]) -> str:
        """Carry out all the calls and return the transaction's hash, or raise `Reverted` and carry out none."""
        name = f"0x{digest(self._settings.seed, 'chain', next(self._numbers))}"
        cash, shares, changes = wallet.cash, defaultdict(Decimal, wallet.shares), []
        for call in calls:
            change = self._change(call, shares, name)
            cash += change.cash
            if change.cash < 0 and cash < 0:
                raise Reverted("transfer amount exceeds balance")
            for token, gained in zip(change.market.tokens, change.shares, strict=True):
                shares[token] += gained
                if gained < 0 and shares[token] < 0:
                    raise Reverted("burn amount exceeds balance")
            changes.append(change)
        for change in changes:
            if any(change.shares):
                self._balances.trade(wallet, change.market.tokens[0], change.cash, change.shares[0])
                self._balances.trade(wallet, change.market.tokens[1], ZERO, change.shares[1])
                self.executed[wallet].append(change)
        return name

    def redeem_all(self, wallet: SimWallet) -> None:
        """As the auto-redeem operator does: each resolved market in which the wallet has winnings."""
        for token, size in list(wallet.shares.items()):
            market = self._catalogue.find(token) if size > 0 else None
            if market and market.winner is not None and market.tokens[market.winner] == token:
                with contextlib.suppress(Reverted):
                    self.execute(wallet, [SimCall("redeem", market.id)])

    def totals(self, wallet: SimWallet) -> dict[CallKind, Decimal]:
        """The dollars that each kind has moved, whoever sent it."""
        executed = self.executed[wallet]
        return {kind: sum((abs(each.cash) for each in executed if each.kind == kind), ZERO) for kind in CALL_KINDS}

    # Reads

    def holdings(self, wallet: SimWallet) -> Holdings:
        """What the RPC says, which under `stale_rpc` is what it said when the fault began."""
        for stale in self._faults.covering("stale_rpc"):
            if kept := stale.kept.get(wallet.address):
                return msgspec.json.decode(kept, type=Holdings)
        return Holdings(wallet.cash, dict(wallet.shares), self.block_ms)

    @property
    def block_ms(self) -> int:
        """The time of the newest block that the RPC knows."""
        return int(min((stale.since for stale in self._faults.covering("stale_rpc")), default=self._timeline.now))

    def freeze(self, wallets: Iterable[SimWallet]) -> dict[str, str]:
        """What a node that stopped now would know."""
        return {wallet.address: msgspec.json.encode(self.holdings(wallet)).decode() for wallet in wallets}

    def activity_rows(self, wallet: SimWallet, since_s: int = 0) -> list[Json]:
        """The Data API's rows, oldest first. It has each one `activity_lag_ms` after the chain."""
        indexed_ms = self._timeline.now - self._settings.activity_lag_ms
        return [self._row(wallet, each) for each in self.executed[wallet] if 1000 * since_s <= each.ms <= indexed_ms]

    def _row(self, wallet: SimWallet, change: Executed) -> Json:
        row = {
            "type": change.kind.upper(),
            "proxy_wallet": wallet.address.lower(),
            "condition_id": change.market.gamma_id,
            "slug": change.market.slug,
            "size": size_text(abs(change.cash)),
            "usdc_size": size_text(abs(change.cash)),
            "timestamp": change.ms // 1000,
            "transaction_hash": change.hash,
        }
        if active := self._faults.trigger("activity_row", market=change.market.id):
            is_blank = active.fault.variant == "blank"
            row |= {"size": "", "transaction_hash": None} if is_blank else {"condition_id": [], "usdc_size": "many"}
        return row

    def _change(self, call: SimCall, held: defaultdict[str, Decimal], name: str) -> Executed:
        if (market := self._catalogue.find(call.market)) is None:
            raise Reverted("condition not prepared yet")
        if not self._balances.may_convert(market, for_cash=call.kind == "split"):
            raise Reverted("the wallet has not approved the contract")
        if call.kind == "split":
            cash, shares = -call.amount, (call.amount, call.amount)
        elif call.kind == "merge":
            cash, shares = call.amount, (-call.amount, -call.amount)
        elif market.winner is None:
            raise Reverted("result for condition not received yet")
        else:
            if call.outcome is None:
                shares = (-held[market.tokens[0]], -held[market.tokens[1]])
            else:
                shares = (ZERO, -call.amount) if call.outcome else (-call.amount, ZERO)
            cash = -shares[market.winner]
        return Executed(call.kind, market, cash, shares, name, self._timeline.ms)
