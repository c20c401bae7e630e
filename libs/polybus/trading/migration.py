"""Reads the stored ledgers of versions 1 and 2, which held paper, live and baskets together.

It changes nothing in storage. The first leader stores the result as one snapshot, so a crash leaves the old or the new.
"""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from polybus.book.money import ZERO, exact, plain, to_millionths, total
from polybus.exchange.executor import FillReport, Signed
from polybus.trading.baskets import ledger as basket_entries
from polybus.trading.baskets.ledger import STRATEGY_ACCOUNTS, BasketState, OpenBasket
from polybus.trading.baskets.trader import settled_message
from polybus.trading.core import entries, rows
from polybus.trading.core.ledger import Ledger
from polybus.trading.core.positions import EventPosition, Lot, PaidMarket, PendingFill, commitment_of
from polybus.trading.core.state import AccountState, LedgerState, OrderRecord, WalletState
from polybus.trading.ledgers import MODES, Ledgers, LedgersSnapshot
from polybus.trading.paper.liquidity import LiquidityLedger, LiquidityUsed
from polybus.wire.accounts import Fill, FillStatus, Mode, Order
from polybus.wire.history import FillRow
from polybus.wire.ids import canonical_id
from polybus.wire.market import Fee, Market
from polybus.wire.orders import Approved, OrderMessage

UNSURE_US = 3_600_000_000
"""Version 2 did not note when a live purchase was confirmed. Those of its last hour are asked about again."""

Used = dict[str, dict[str, dict[str, Decimal]]]


class _Position(Struct):
    exclusive: bool
    lots: dict[str, Lot] = {}
    contenders: list[str] | None = None
    failed: dict[str, Fill] = {}
    unconfirmed: dict[str, tuple[str, Decimal]] = {}
    """Live sales, by id: the market, and the cost that each took out of its lot."""


class _Account(Struct):
    mode: Mode
    cash: Decimal
    cancel_after_secs: float | None = None
    seq: int = 0
    realised: Decimal = ZERO
    fees: Decimal = ZERO
    events: dict[str, _Position] = {}
    settlements: dict[str, PaidMarket] = {}
    fills: list[Fill] = []


class _Order(Struct):
    order: Order
    digest: str
    group: str
    event: str
    exclusive: bool
    record: Market | None
    signed: Signed | None = None
    cancel_reason: str | None = None
    fills: dict[str, Fill] = {}
    fee: Fee | None = None


class _Day(Struct):
    number: int = 0
    start: Decimal = ZERO
    """The worst-case profit from which the day's loss was measured."""
    deepest_loss: Decimal = ZERO


class _Version2(Struct, kw_only=True):
    halt_reason: str | None = None
    accounts: dict[str, _Account] = {}
    open: dict[str, _Order] = {}
    closed: dict[str, _Order] = {}
    retired: dict[str, bool] = {}
    days: dict[Mode, _Day] = {}
    wallet: tuple[str, str] | None = None
    sources: list[str] = []
    used: Used = {}
    baskets: dict[str, OpenBasket] = {}
    decided: dict[str, int] = {}
    unfinished: dict[str, int] = {}
    counts: dict[str, int] = {}
    history: list[OrderMessage] = []
    history_length: int = 0


class _Version1(Struct, kw_only=True):
    halt_reason: str | None = None
    sources: list[str] = []
    counts: dict[str, int] = {}
    entries: int = 0
    realised: Decimal = ZERO
    fees: Decimal = ZERO
    day: int = 0
    day_start: Decimal = ZERO
    day_deepest_loss: Decimal = ZERO
    holdings: dict[str, _Position] = {}
    pending: dict[str, Approved] = {}
    taken: Used = {}
    decided: dict[str, int] = {}
    unfinished: dict[str, int] = {}


@exact
def from_version_1(state: bytes, history: Sequence[bytes], keep: int) -> Ledgers:
    """Its positions become the strategies' paper account, under the canonical ids of their markets."""
    old = msgspec.json.decode(state, type=_Version1)
    events = {event if held.exclusive else canonical_id(event): held for event, held in old.holdings.items()}
    for position in events.values():
        position.contenders = position.contenders and list(map(canonical_id, position.contenders))
        for lot in position.lots.values():
            lot.market = canonical_id(lot.market)
    cash = old.realised - total(lot.cost for position in events.values() for lot in position.lots.values())
    account = _Account("paper", cash, realised=old.realised, fees=old.fees, events=events)
    as_version_2 = _Version2(
        halt_reason=old.halt_reason,
        accounts={STRATEGY_ACCOUNTS["paper"]: account},
        days={"paper": _Day(old.day, old.day_start, old.day_deepest_loss)},
        sources=old.sources,
        used={canonical_id(market): used for market, used in old.taken.items()},
        baskets={name: OpenBasket(approved) for name, approved in old.pending.items()},
        decided=old.decided,
        unfinished=old.unfinished,
        counts=old.counts,
        history=[msgspec.json.decode(entry, type=tuple[int, OrderMessage])[1] for entry in history],
        history_length=old.entries,
    )
    return _Migration(as_version_2, keep).finish()


@exact
def from_version_2(state: bytes, journal: Sequence[bytes], keep: int) -> Ledgers:
    migration = _Migration(msgspec.json.decode(state, type=_Version2), keep)
    for entry in journal:
        migration.replay(msgspec.json.decode(entry, type=dict[str, Any]))
    return migration.finish()


class _Migration:
    """Converts the snapshot, and then applies each later entry as the entry that now says the same."""

    def __init__(self, old: _Version2, keep: int) -> None:
        self._keep, self._days = keep, {mode: old.days.get(mode, _Day()) for mode in MODES}
        snapshot = LedgersSnapshot(liquidity=LiquidityLedger(old.used))
        snapshot.baskets = BasketState(
            baskets=old.baskets,
            decided=old.decided,
            unfinished=old.unfinished,
            counts=old.counts,
            messages=old.history,
            messages_ever=old.history_length,
        )
        snapshot.live.wallet = WalletState(*old.wallet) if old.wallet else None
        for state in snapshot.paper, snapshot.live:
            _convert_state(old, state)
        self._ledgers = Ledgers(keep, snapshot)
        for mode, ledger in self._ledgers.of.items():
            ledger.apply(entries.DayBegun(self._days[mode].number))

    def replay(self, old: dict[str, Any]) -> None:
        ledgers, kind = self._ledgers, old["type"]
        match kind:
            case "AccountOpened":
                self._open_account(old)
            case "OrderPlaced":
                self._place(old)
            case "OrderSigned":
                self._ledger_of(old["signed"]["order"]).apply(msgspec.convert(old, entries.OrderSigned))
            case "OrderChanged":
                self._ledger_of(old["order"]).apply(msgspec.convert(old, entries.OrderChanged))
            case "CancelRequested":  # it took no `seq`
                kept = self._ledger_of(old["order"]).state.open[old["order"]]
                kept.cancel_reason, kept.order = old["reason"], replace(kept.order, cancel_requested=True)
            case "OrderFilled":
                self._fill(msgspec.convert(old["fill"], Fill))
            case "FillConfirmed":
                self._confirm(old["order"], old["id"])
            case "MarketSettled":
                self._pay(msgspec.convert(old["record"], Market), old["at_us"])
            case "MarketEnded" | "HaltChanged":
                for ledger in ledgers.of.values():
                    ledger.apply(msgspec.convert(old, entries.MarketEnded | entries.HaltChanged))
            case "WalletChosen":
                ledgers.of["live"].apply(msgspec.convert(old, entries.WalletChosen))
            case "DayBegun":
                self._days[old["mode"]] = _Day(old["day"], Decimal(old["start"]))
                ledgers.of[old["mode"]].apply(entries.DayBegun(old["day"]))
            case "LiquidityUsed":
                ledgers.liquidity.apply(msgspec.convert(old, LiquidityUsed))
            case _:
                ledgers.baskets.apply(msgspec.convert(old, basket_entries.BasketEntry))

    def finish(self) -> Ledgers:
        live = self._ledgers.of["live"].state
        newest_us = max((kept.order.updated_us for kept in (*live.open.values(), *live.watched.values())), default=0)
        for kept in (*live.open.values(), *live.watched.values()):
            for fill in list(kept.fills.values()):
                if fill.at_us > newest_us - UNSURE_US:
                    _unconfirm_purchase(live, kept, fill)
        ledgers = Ledgers(self._keep, self._ledgers.snapshot)
        for mode, ledger in ledgers.of.items():
            # It is not known which account the loss of the day belongs to.
            day, loss = self._days[mode], self._days[mode].start - _worst_case(ledger)
            ledger.state.unassigned_loss = max(ZERO, loss - ledger.exposures.total_loss())
            ledger.state.deepest_loss = max(day.deepest_loss, loss)
        return ledgers

    def _ledger_of(self, order: str) -> Ledger:
        account = order.partition("/")[0]
        if (mode := self._ledgers.mode_of(account)) is None:
            raise KeyError(f"no account {account}")
        return self._ledgers.of[mode]

    def _open_account(self, old: dict[str, Any]) -> None:
        accounts, cash = self._ledgers.of[old["mode"]].state.accounts, Decimal(old["cash"])
        account = accounts.setdefault(old["account"], AccountState(opened_us=0, budget=cash, cash=cash))
        account.cancel_after_secs = old["cancel_after_secs"]

    def _place(self, old: dict[str, Any]) -> None:
        entry = msgspec.convert(old, entries.OrderPlaced)
        if basket := self._ledgers.baskets.state.baskets.get(old.get("basket") or ""):
            basket.orders.append(entry.order.id)
            if basket.decision.exhaustive:
                entry = replace(entry, contenders=[leg.market for leg in basket.decision.legs])
        self._ledger_of(entry.order.id).apply(entry)

    def _fill(self, fill: Fill) -> None:
        """Like version 2, it takes a purchase for confirmed until it fails."""
        order = f"{fill.account}/{fill.client_id}"
        ledger, is_pending_sale = self._ledger_of(order), fill.mode == "live" and fill.side == "SELL"
        if (kept := ledger.find(order)) is None:
            raise KeyError(f"no order {order}")
        status: FillStatus = "matched" if is_pending_sale else "confirmed"
        if fill.reversed:
            status = "failed"
            _unconfirm_purchase(ledger.state, kept, kept.fills[fill.id], even_if_sold=True)
        ledger.apply(entries.FillChanged(_report_of(fill, status), fill.at_us))
        self._note_loss(fill.mode)

    def _confirm(self, order: str, name: str) -> None:
        ledger = self._ledger_of(order)
        if (kept := ledger.find(order)) and (fill := kept.fills[name]).status == "matched":
            ledger.apply(entries.FillChanged(_report_of(fill, "confirmed"), fill.at_us))

    def _pay(self, record: Market, at_us: int) -> None:
        self._ledgers.liquidity.apply(LiquidityUsed(record.market, {}))
        for mode in reversed(MODES):
            for update in self._ledgers.of[mode].apply(entries.MarketPaid(record, at_us)):
                if update.payout and update.account == STRATEGY_ACCOUNTS[mode]:
                    self._ledgers.baskets.apply(basket_entries.BasketPaid(settled_message(update.payout, record)))
            self._note_loss(mode)

    def _note_loss(self, mode: Mode) -> None:
        day = self._days[mode]
        day.deepest_loss = max(day.deepest_loss, day.start - _worst_case(self._ledgers.of[mode]))


def _worst_case(ledger: Ledger) -> Decimal:
    held = ledger.exposures.of_all()
    return total(account.realised for account in ledger.state.accounts.values()) + held.payout - held.cost


def _convert_state(old: _Version2, state: LedgerState) -> None:
    """Fill in the part that belongs to the state's mode."""
    accounts = {name: account for name, account in old.accounts.items() if account.mode == state.mode}
    state.halt_reason, state.sources = old.halt_reason, old.sources if accounts else []
    for name in old.retired:  # a digest does not show its mode
        state.retired.add(bytes.fromhex(name))
    fills: dict[str, FillRow] = {}
    for name, account in accounts.items():
        fills |= _fill_rows(old, name, account)
        state.accounts[name] = _convert_account(account, fills)
    for name, kept in (*old.closed.items(), *old.open.items()):
        if kept.order.account in accounts:
            converted = _convert_order(kept, fills)
            if kept.order.is_open:
                state.open[name] = converted
                continue
            (state.watched if kept.order.venue_id else state.closed)[name] = converted
            state.unarchived += [rows.order_row(kept.order)] if state.archives_orders else []
    state.unarchived += sorted(fills.values(), key=lambda fill: (fill.at_us, fill.seqs))


def _fill_rows(old: _Version2, name: str, account: _Account) -> dict[str, FillRow]:
    """Every fill of the account that version 2 still had anywhere, by id."""
    orders = {
        kept.order.client_id: kept for kept in (*old.closed.values(), *old.open.values()) if kept.order.account == name
    }
    failed = {fill.id: fill for position in account.events.values() for fill in position.failed.values()}
    unconfirmed = {sale for position in account.events.values() for sale in position.unconfirmed}
    announced = [*account.fills, *failed.values(), *(fill for kept in orders.values() for fill in kept.fills.values())]
    found: dict[str, FillRow] = {}
    for fill in sorted({fill.seq: fill for fill in announced}.values(), key=lambda fill: fill.seq):
        status: FillStatus = "matched" if fill.id in unconfirmed else "confirmed"
        if fill.reversed:
            status = "failed" if fill.id in failed else "failed_for_good"
        kept = orders.get(fill.client_id)
        if status in ("matched", "failed") and not (kept and fill.id in kept.fills):
            status = "failed_for_good" if fill.reversed else "confirmed"  # no report of it could be booked any more
        # Of an order that was forgotten, only what its fills say is known.
        order = kept.order if kept else _order_of(fill)
        row = found.get(fill.id) or rows.fill_row(_report_of(fill, status), order, fill.at_us)
        earlier = row.seqs or ((0,) if fill.reversed else ())
        found[fill.id] = replace(row, status=status, seqs=(*earlier, fill.seq))
    return found


def _convert_account(old: _Account, fills: dict[str, FillRow]) -> AccountState:
    events = {}
    for event, held in old.events.items():
        position = events[event] = EventPosition(held.exclusive, held.lots, held.contenders)
        for name in (*held.failed, *held.unconfirmed):
            if (fill := fills.get(name)) and fill.status == "failed":
                position.pending[name] = PendingFill(fill, ZERO)
            elif fill and fill.status == "matched":
                position.pending[name] = PendingFill(fill, -held.unconfirmed[name][1])
                position.lots.setdefault(fill.token, Lot("", fill.market, fill.slug, fill.outcome))
    cost = total(lot.cost for position in events.values() for lot in position.lots.values())
    latest = [fills[each.id].as_fill(each.seq, each.at_us, reversed=each.reversed) for each in old.fills]
    return AccountState(
        opened_us=0,
        budget=to_millionths(old.cash + cost - old.realised),
        cash=to_millionths(old.cash),
        cancel_after_secs=old.cancel_after_secs,
        seq=old.seq,
        realised=to_millionths(old.realised),
        fees=plain(old.fees),
        events=events,
        paid_markets=old.settlements,
        fills=latest,
    )


def _convert_order(old: _Order, fills: dict[str, FillRow]) -> OrderRecord:
    return OrderRecord(
        order=replace(old.order, cancel_requested=old.cancel_reason is not None),
        digest=old.digest,
        group=old.group,
        event=old.event,
        exclusive=old.exclusive,
        fee=old.record.fee if old.record else old.fee,
        record=old.record,
        signed=old.signed,
        cancel_reason=old.cancel_reason,
        is_reserved=old.order.is_open,
        fills={name: fills[name] for name in old.fills},
    )


def _unconfirm_purchase(state: LedgerState, kept: OrderRecord, fill: FillRow, *, even_if_sold: bool = False) -> None:
    """Make a purchase `matched` again, so that it can fail. One whose shares have been sold or paid was confirmed."""
    if fill.side != "BUY" or fill.status != "confirmed":
        return
    account, cost = state.accounts[fill.account], commitment_of(fill).cost
    position = account.events.get(kept.event)
    if not even_if_sold and (position is None or position.certain(fill.token).size < fill.size):
        return
    position = account.events.setdefault(kept.event, EventPosition(kept.exclusive))
    lot = position.lots.setdefault(fill.token, Lot(kept.group, fill.market, fill.slug, fill.outcome))
    kept.fills[fill.id] = matched = replace(fill, status="matched")
    position.pending[fill.id] = PendingFill(matched, cost)
    if lot.carried.size > position.confirmed(fill.token).size:
        lot.carried = position.confirmed(fill.token)
    else:
        position.cash_today += cost
    state.unarchived = [matched if row.key == fill.key else row for row in state.unarchived]
    account.fills = [replace(each, status="matched") if each.id == fill.id else each for each in account.fills]


def _report_of(fill: Fill | FillRow, status: FillStatus) -> FillReport:
    """The id of a live fill began with the venue's id of its trade."""
    trade = fill.id.partition(":")[0] if fill.mode == "live" else None
    order = f"{fill.account}/{fill.client_id}"
    return FillReport(order, fill.id, status, fill.price, fill.size, fill.fee, fill.maker, trade)


def _order_of(fill: Fill) -> Order:
    same = ("account", "client_id", "mode", "market", "slug", "token", "outcome", "side", "price", "size")
    fields = {name: getattr(fill, name) for name in same}
    return Order(source="", time_in_force="GTC", created_us=fill.at_us, updated_us=fill.at_us, **fields)
