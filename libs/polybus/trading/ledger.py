"""The fold of the journal: accounts, orders, positions and baskets."""

from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal
from hashlib import blake2b
from typing import Any, Final, NamedTuple

from msgspec.structs import replace

from polybus.book import spell
from polybus.book.money import ZERO, exact, total
from polybus.trading import entries
from polybus.trading.positions import Commitment, EventPosition, Lot, Settlement, commitment_of
from polybus.trading.rules import commitment, plain
from polybus.trading.state import STRATEGY_ACCOUNTS, AccountState, Day, LedgerState, OpenBasket, OrderRecord
from polybus.wire.accounts import AccountPosition, AccountUpdate, Fill, Mode, Order, Payout
from polybus.wire.market import Market
from polybus.wire.orders import OrderMessage, Rejected, Settled

MAX_CLOSED: Final = 2000
MAX_RETIRED: Final = 100_000
MAX_DECIDED: Final = 2000
MAX_SETTLEMENTS: Final = 500
MAX_FILLS: Final = 200

Announcement = AccountUpdate | OrderMessage


class Exposure(NamedTuple):
    """Of one account in one event, or a sum of such."""

    cost: Decimal = ZERO
    """Of the positions."""
    payout: Decimal = ZERO
    """The least that they pay."""
    reserved: Decimal = ZERO
    """The most that open orders can cost."""
    at_risk: Decimal = ZERO
    """The most by which open orders can lower the worst case."""


def digest(content: bytes) -> str:
    return blake2b(content, digest_size=8).hexdigest()


def count_name(mode: Mode, count: str) -> str:
    return count if mode == "paper" else f"{mode}_{count}"


def position_of(token: str, lot: Lot, mark: Decimal | None = None) -> AccountPosition:
    return AccountPosition(
        market=lot.market,
        slug=lot.slug,
        token=token,
        outcome=lot.outcome,
        size=plain(lot.size),
        cost=plain(lot.cost),
        mark=mark,
    )


class Ledger:
    """`apply` changes it, at a cost that does not depend on what came before.

    Losses are judged by the worst case. Settled profit would not do: a sound No basket loses one leg whole.
    """

    @exact
    def __init__(self, keep: int, state: LedgerState | None = None) -> None:
        """It keeps the last `keep` messages of `pm.v1.order`."""
        self.state, self._keep = state or LedgerState(), keep
        self._open: defaultdict[str, dict[str, OrderRecord]] = defaultdict(dict)
        self._exposures: dict[tuple[str, str], Exposure] = {}
        self._sums: defaultdict[str, Exposure] = defaultdict(Exposure)
        self._out: list[Announcement] = []
        for name, kept in self.state.open.items():
            self._open[kept.order.account][name] = kept
        for name, account in self.state.accounts.items():
            for event in list(account.events):
                self._reassess(name, event)

    def find(self, order: str) -> OrderRecord | None:
        return self.state.open.get(order) or self.state.closed.get(order)

    def is_retired(self, order: str) -> bool:
        return digest(order.encode()) in self.state.retired

    def open_orders(self, account: str) -> list[OrderRecord]:
        return list(self._open.get(account, {}).values())

    @property
    def unknown_orders(self) -> list[Order]:
        return [kept.order for kept in self.state.open.values() if kept.order.state == "unknown"]

    def accounts(self, mode: Mode) -> dict[str, AccountState]:
        return {name: account for name, account in self.state.accounts.items() if account.mode == mode}

    def event_of(self, account: str, record: Market) -> str:
        """A market stays in the event that it was first traded in, even if its record comes to name another."""
        for event, position in self.state.accounts[account].events.items():
            if event == record.market or not position.lots.keys().isdisjoint(record.tokens):
                return event
        return record.basket.id if record.basket else record.market

    def commitments(self, account: str, event: str) -> list[Commitment]:
        orders = (kept for kept in self._open[account].values() if kept.event == event)
        position = self.state.accounts[account].events.get(event)
        failed = map(commitment_of, position.failed.values() if position else ())
        return [*(commitment(_as_matched(kept), kept.record) for kept in orders if kept.record), *failed]

    def exposure(self, account: str, event: str | None = None) -> Exposure:
        return self._sums[account] if event is None else self._exposures.get((account, event), Exposure())

    def total_exposure(self, mode: Mode, event: str | None = None) -> Exposure:
        return Exposure(*map(total, zip(*(self.exposure(name, event) for name in self.accounts(mode)), strict=True)))

    def worst_case(self, mode: Mode) -> Decimal:
        """The profit so far, if every open position pays its least."""
        held = self.total_exposure(mode)
        return total(account.realised for account in self.accounts(mode).values()) + held.payout - held.cost

    @property
    def markets(self) -> set[str]:
        """Those whose result is awaited."""
        positions = [position for account in self.state.accounts.values() for position in account.events.values()]
        held = {each.market for position in positions for each in position.lots.values()}
        failed = {each.market for position in positions for each in position.failed.values()}
        sold = {market for position in positions for market, _ in position.unconfirmed.values()}
        return held | failed | sold | {kept.order.market for kept in self.state.open.values()}

    def is_news(self, record: Market) -> bool:
        """Whether this final result would settle a position, or correct a settlement."""
        payouts = record.final_payouts() or {}
        settlements = (account.settlements.get(record.market) for account in self.state.accounts.values())
        return record.market in self.markets or any(each and each.worth(payouts) != each.paid for each in settlements)

    def heard_of(self, key: str, now_us: int) -> None:
        """An opportunity goes on. That is repeated too often to be worth an entry."""
        self.state.unfinished.pop(key, None)
        _remember(self.state.unfinished, key, now_us, MAX_DECIDED)

    @exact
    def apply(self, entry: entries.Entry) -> list[Announcement]:
        """Returns the messages that announce it."""
        state, self._out = self.state, []
        match entry:
            case entries.AccountOpened():
                account = state.accounts.setdefault(entry.account, AccountState(entry.mode, entry.cash))
                account.cancel_after_secs = entry.cancel_after_secs
            case entries.OrderPlaced():
                self._place(entry)
            case entries.OrderSigned(signed):
                kept = state.open[signed.order]
                kept.signed, kept.order = signed, replace(kept.order, venue_id=signed.venue_id)
            case entries.OrderChanged():
                kept = state.open[entry.order]
                self._update(kept, replace(kept.order, state=entry.state, reason=entry.reason, updated_us=entry.at_us))
                self._announce(kept.order.account, kept.order.source, order=kept.order)
            case entries.CancelRequested():
                state.open[entry.order].cancel_reason = entry.reason
            case entries.OrderFilled():
                self._fill(entry.fill)
            case entries.FillConfirmed() if sold := self.find(entry.order):
                del self._position(sold).unconfirmed[entry.id]
                self._reassess(sold.order.account, sold.event)
            case entries.MarketSettled():
                for name in state.accounts:
                    self._settle(name, entry.record, entry.record.final_payouts() or {}, entry.at_us)
                state.used.pop(entry.record.market, None)
            case entries.MarketEnded():
                for lot in (lot for account in state.accounts.values() for lot in account.lots.values()):
                    lot.ended = entry.ended if lot.market == entry.market else lot.ended
            case entries.WalletChosen():
                state.wallet = entry.venue, entry.address
            case entries.HaltChanged():
                state.halt_reason = entry.reason
            case entries.DayBegun():
                state.days[entry.mode] = Day(entry.day, entry.start)
            case entries.BasketDecided(key, decision):
                _remember(state.decided, decision.id, decision.sent_us, MAX_DECIDED)
                self.heard_of(key, decision.sent_us)
                if not isinstance(decision, Rejected):
                    state.baskets[decision.id] = OpenBasket(decision)
                self._add_history("rejected" if isinstance(decision, Rejected) else "approved", decision)
            case entries.BasketRefused():
                state.baskets[entry.basket].refusal = entry.reason
            case entries.BasketFinished(executed):
                del state.baskets[executed.id]
                self._add_history(executed.result, executed)
            case entries.OpportunityGone():
                state.unfinished.pop(entry.key, None)
            case entries.LiquidityUsed():
                state.used.pop(entry.market, None)
                state.used.update({entry.market: entry.used} if entry.used else {})
        return self._out

    def _place(self, entry: entries.OrderPlaced) -> None:
        state, order, record = self.state, entry.order, entry.record
        event = self.event_of(order.account, record)
        kept = OrderRecord(order, entry.digest, record.group, event, event != record.market, record, entry.basket)
        state.open[order.id] = self._open[order.account][order.id] = kept
        state.sources = sorted({*state.sources, order.source})
        position = self._position(kept)
        if basket := state.baskets.get(entry.basket or ""):
            basket.orders.append(order.id)
            if basket.decision.exhaustive and position.contenders is None:
                position.contenders = [leg.market for leg in basket.decision.legs]
        self._reassess(order.account, event)
        self._announce(order.account, order.source, order=order)

    def _fill(self, fill: Fill) -> None:
        kept = self.find(f"{fill.account}/{fill.client_id}")
        assert kept
        account, position, order = self.state.accounts[fill.account], self._position(kept), kept.order
        sign, fill = -1 if fill.reversed else 1, replace(fill, seq=account.seq + 1)
        kept.fills[fill.id] = fill
        position.failed.pop(fill.id, None)
        position.failed.update({fill.id: fill} if fill.reversed else {})
        account.realised += position.book(fill, kept.group)
        account.cash -= sign * commitment_of(fill).cost
        account.fees += sign * fill.fee
        account.fills = [*account.fills[1 - MAX_FILLS :], fill]
        if basket := self.state.baskets.get(kept.basket or ""):
            basket.fills = [each for each in (*basket.fills, fill) if each.id != fill.id or not fill.reversed]
        filled, state = order.filled + sign * fill.size, order.state
        if order.is_open and order.amount is None and filled >= order.size:
            state = "filled"
        elif state in ("sent", "open"):
            state = "partly_filled"
        notional, fees = order.notional + sign * fill.size * fill.price, order.fees + sign * fill.fee
        amounts: dict[str, Any] = {"filled": plain(filled), "notional": plain(notional), "fees": plain(fees)}
        self._update(kept, replace(order, state=state, updated_us=fill.at_us, **amounts))
        lot = position.lots.get(fill.token) or Lot(kept.group, fill.market, fill.slug, fill.outcome)
        self._announce(fill.account, order.source, order=kept.order, fill=fill, position=position_of(fill.token, lot))
        self._note_loss(fill.mode)

    def _update(self, kept: OrderRecord, order: Order) -> None:
        state, kept.order = self.state, order
        if not order.is_open and order.id in state.open:
            del state.open[order.id], self._open[order.account][order.id]
            kept.fee = kept.record.fee if kept.record and kept.signed else None
            kept.record = kept.signed = None
            if forgotten := _remember(state.closed, order.id, kept, MAX_CLOSED):
                _remember(state.retired, digest(forgotten.encode()), True, MAX_RETIRED)
        self._reassess(order.account, kept.event)

    def _settle(self, name: str, record: Market, payouts: Mapping[str, str], at_us: int) -> None:
        """Pay the shares that are held, and the difference if earlier ones were paid by another result."""
        account, lots = self.state.accounts[name], {}
        settlement = account.settlements.get(record.market)
        corrected = settlement is not None and settlement.worth(payouts) != settlement.paid
        event = settlement.event if settlement else self.event_of(name, record)
        if position := account.events.get(event):
            lots = position.settle(record, payouts)
            position.contenders = None if corrected else position.contenders
            self._reassess(name, event)
        for token, lot in lots.items():
            settlement = settlement or Settlement(event, lot.group, lot.slug, {})
            settlement.shares[token] = settlement.shares.get(token, ZERO) + lot.size
        if settlement is None or not (lots or corrected):
            return
        _remember(account.settlements, record.market, settlement, MAX_SETTLEMENTS)
        cost, payout = total(lot.cost for lot in lots.values()), settlement.worth(payouts) - settlement.paid
        settlement.paid += payout
        account.cash += payout
        account.realised += payout - cost
        self._note_loss(account.mode)
        about: dict[str, Any] = {"market": record.market, "slug": settlement.slug, "correction": corrected}
        paid = Payout(account=name, mode=account.mode, cost=plain(cost), payout=plain(payout), at_us=at_us, **about)
        self._announce(name, record.source, payout=paid)
        if name == STRATEGY_ACCOUNTS[account.mode]:
            about |= {"cost": spell(cost), "payout": spell(payout), "profit": spell(payout - cost)}
            about |= {"source": record.source, "mode": account.mode, "winner": record.winner}
            self._add_history("settled", Settled(group=settlement.group, sent_us=at_us, **about))

    def _position(self, kept: OrderRecord) -> EventPosition:
        return self.state.accounts[kept.order.account].events.setdefault(kept.event, EventPosition(kept.exclusive))

    def _reassess(self, name: str, event: str) -> None:
        events, commitments = self.state.accounts[name].events, self.commitments(name, event)
        old, new = self._exposures.pop((name, event), Exposure()), Exposure()
        if (position := events.get(event)) and (position.lots or commitments or position.unconfirmed):
            payout, reserved = position.least_payout(), total(max(each.cost, ZERO) for each in commitments)
            reserved += total(cost for _, cost in position.unconfirmed.values())
            new = Exposure(position.cost, payout, reserved, payout - position.least_payout(commitments))
            self._exposures[name, event] = new
        else:
            events.pop(event, None)
        self._sums[name] = Exposure(*(a - b + c for a, b, c in zip(self._sums[name], old, new, strict=True)))

    def _note_loss(self, mode: Mode) -> None:
        day = self.state.days[mode]
        day.deepest_loss = max(day.deepest_loss, day.start - self.worst_case(mode))

    def _announce(self, name: str, source: str, **news: Any) -> None:
        account = self.state.accounts[name]
        account.seq += 1
        money: dict[str, Any] = {"cash": plain(account.cash), "realised": plain(account.realised)}
        self._out.append(AccountUpdate(source=source, account=name, seq=account.seq, **money, **news))

    def _add_history(self, count: str, message: OrderMessage) -> None:
        state = self.state
        count = count_name(message.mode, count)
        state.counts[count] = state.counts.get(count, 0) + 1
        state.history.append(message)
        state.history_length += 1
        del state.history[: -self._keep]
        self._out.append(message)


def _as_matched(kept: OrderRecord) -> Order:
    """The venue does not match again the part of an order whose settlement failed."""
    if not (failed := [fill for fill in kept.fills.values() if fill.reversed]):
        return kept.order
    size, notional = total(fill.size for fill in failed), total(fill.size * fill.price for fill in failed)
    return replace(kept.order, filled=kept.order.filled + size, notional=kept.order.notional + notional)


def _remember(memory: dict[str, Any], name: str, value: object, most: int) -> str | None:
    """Returns the name that was forgotten to make room, if any."""
    memory[name] = value
    if len(memory) <= most:
        return None
    del memory[oldest := next(iter(memory))]
    return oldest
