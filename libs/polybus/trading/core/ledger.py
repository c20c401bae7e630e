"""The fold of one engine's journal: accounts, orders and positions."""

from collections import defaultdict
from decimal import Decimal
from typing import Any, Final

from msgspec.structs import replace

from polybus.book.money import ZERO, exact, plain, total
from polybus.book.rewards import rebate
from polybus.trading.core import entries, rows
from polybus.trading.core.conversion_ledger import ConversionLedger
from polybus.trading.core.daily_loss import EventLoss
from polybus.trading.core.exposure import Exposures
from polybus.trading.core.fill_states import BOOKED, PENDING
from polybus.trading.core.order_states import state_after_fill
from polybus.trading.core.positions import EventPosition, Lot, PaidMarket, Shares, commitment_of
from polybus.trading.core.retired_ids import digest
from polybus.trading.core.state import AccountState, LedgerState, OrderRecord, Transfer, WalletState, remember
from polybus.wire.accounts import AccountUpdate, Order, Payout
from polybus.wire.history import AdjustmentKind, AdjustmentRow, FillRow
from polybus.wire.market import Market

MAX_CLOSED: Final = 2000
MAX_REMEMBERED: Final = 500
"""Of paid markets in an account, and of outside splits and outside shares in the wallet."""
MAX_FILLS: Final = 200
RECENT_US: Final = 600_000_000
"""The longest that a transfer can be allowed to take to show in a balance."""


class Ledger:
    """`apply` changes it, at a cost that depends neither on what came before nor on the number of open orders."""

    @exact
    def __init__(self, state: LedgerState) -> None:
        self.state, self.exposures = state, Exposures(state)
        self.conversions = ConversionLedger(self)
        self.unknown: dict[str, OrderRecord] = {}
        """The orders whose fate is not known."""
        self._open: defaultdict[str, dict[str, OrderRecord]] = defaultdict(dict)
        self._events: defaultdict[str, dict[str, str]] = defaultdict(dict)  # by account and market
        self._out: list[AccountUpdate] = []
        for kept in (*state.open.values(), *state.watched.values()):
            self._index(kept)
        for name, account in state.accounts.items():
            for event, position in account.events.items():
                self._events[name] |= {lot.market: event for lot in position.lots.values()}
                self._events[name] |= {each.market: event for each in position.converting.values()}

    def find(self, order: str) -> OrderRecord | None:
        return self.state.open.get(order) or self.state.watched.get(order) or self.state.closed.get(order)

    def is_retired(self, order: str) -> bool:
        return digest(order.encode()) in self.state.retired

    def open_orders(self, account: str) -> dict[str, OrderRecord]:
        """By id, oldest first. It is the ledger's own index: copy it before appending an entry."""
        return self._open.get(account, {})

    def event_of(self, account: str, record: Market) -> str:
        """A market stays in the event that it was first traded in, even if its record comes to name another."""
        known = self._events.get(account, {}).get(record.market)
        return known or (record.basket.id if record.basket else record.market)

    def position(self, account: str, record: Market) -> EventPosition:
        """An empty one if the account has nothing in the market's event."""
        event = self.event_of(account, record)
        return self.state.accounts[account].events.get(event) or EventPosition(event != record.market)

    def enter(self, account: str, record: Market) -> tuple[str, EventPosition]:
        """The market's event and the account's position in it, which is made if it is new."""
        event, position = self.event_of(account, record), self.position(account, record)
        self._events[account][record.market], self.state.accounts[account].events[event] = event, position
        return event, position

    def held_in(self, account: str, market: str) -> tuple[str, EventPosition]:
        """Like `enter`, for a market in which the account has shares."""
        event = self._events[account][market]
        return event, self.state.accounts[account].events[event]

    def pending_fills(self) -> list[FillRow]:
        positions = (position for account in self.state.accounts.values() for position in account.events.values())
        return [each.fill for position in positions for each in position.pending.values()]

    def markets_that_may_fill(self) -> set[str]:
        """Those in which an order is still reserved."""
        orders = (*self.state.open.values(), *self.state.watched.values())
        return {kept.order.market for kept in orders if kept.is_reserved}

    @property
    def markets(self) -> set[str]:
        """Those whose result is awaited."""
        held = {lot.market for account in self.state.accounts.values() for lot in account.lots.values()}
        pending = {fill.market for fill in self.pending_fills()}
        converting = {kept.conversion.market for kept in self.state.conversions.values()}
        return held | pending | converting | {kept.order.market for kept in self.state.open.values()}

    def lots_in(self, account: str, market: str) -> dict[str, Lot]:
        position = self.state.accounts[account].events.get(self._events[account].get(market, ""))
        return {token: lot for token, lot in position.lots.items() if lot.market == market} if position else {}

    @exact
    def apply(self, entry: entries.Entry) -> list[AccountUpdate]:
        """Returns the messages that announce it."""
        state, self._out = self.state, []
        match entry:
            case entries.OrderPlaced():
                self._place(entry)
            case entries.OrderChanged():
                self._change_order(entry)
            case entries.CancelRequested():
                kept = state.open[entry.order]
                kept.cancel_reason = entry.reason
                kept.order = replace(kept.order, cancel_requested=True, updated_us=entry.at_us)
                self.announce(kept.order.account, kept.order.source, order=kept.order)
            case entries.OrderSigned(signed):
                kept = state.open[signed.order]
                kept.signed, kept.order = signed, replace(kept.order, venue_id=signed.venue_id)
            case entries.FillChanged():
                self._change_fill(entry)
            case entries.OrdersReleased():
                for name in entry.orders:
                    self._release(state.watched[name])
            case entries.OrdersClosed():
                for name in entry.orders:
                    self._release(state.watched[name])
                    self._close(state.watched.pop(name))
            case _ if isinstance(entry, entries.ConversionEntry):
                self.conversions.apply(entry)
            case entries.RewardsEstimated():
                for name, amount in entry.amounts.items():
                    state.accounts[name].rewards += amount
            case entries.MarketPaid():
                for name in state.accounts:
                    self._pay(name, entry.record, entry.at_us)
            case entries.MarketEnded():
                for name in state.accounts:
                    for lot in self.lots_in(name, entry.market).values():
                        lot.ended = entry.ended
            case entries.AccountOpened():
                state.accounts[entry.account] = AccountState(opened_us=entry.at_us)
            case entries.SilenceSet():
                state.accounts[entry.account].cancel_after_secs = entry.cancel_after_secs
            case entries.BudgetSet():
                self._set_budget(entry)
            case entries.AccountDeleted():
                self._delete(entry)
            case entries.HaltChanged():
                halted = state if entry.account is None else state.accounts[entry.account]
                halted.halt_reason = entry.reason
            case entries.DayBegun():
                self._begin_day(entry.day)
            case entries.SharesWrittenOff():
                self._write_off(entry)
            case entries.RowsArchived():
                del state.unarchived[: entry.count]
            case entries.WalletChosen():
                state.wallet = WalletState(entry.venue, entry.address)
            case _:
                self._change_wallet(entry)
        return self._out

    # Orders

    def _place(self, entry: entries.OrderPlaced) -> None:
        state, order, record = self.state, entry.order, entry.record
        event = self.event_of(order.account, record)
        kept = state.open[order.id] = OrderRecord(
            order=order,
            digest=entry.digest,
            group=record.group,
            event=event,
            exclusive=event != record.market,
            fee=record.fee,
            rebate_rate=record.rebate_rate,
            record=record,
            session=entry.session,
            is_reserved=True,
        )
        if order.source not in state.sources:
            state.sources = sorted([*state.sources, order.source])
        if entry.contenders and kept.exclusive and (position := self._position(kept)).contenders is None:
            position.contenders = entry.contenders
        self._update(kept, order)
        self.announce(order.account, order.source, order=order)

    def _change_order(self, entry: entries.OrderChanged) -> None:
        kept = self.find(entry.order)
        assert kept
        before = kept.order
        order = replace(before, state=entry.state, reason=entry.reason, detail=entry.detail, updated_us=entry.at_us)
        kept.is_reserved = order.is_open or entry.may_fill
        changed = order if order.state != before.state else None
        self._update(kept, changed or before)
        self.announce(order.account, order.source, order=changed, may_fill=_if_it_may_fill(kept))

    def _update(self, kept: OrderRecord, order: Order) -> None:
        state, kept.order = self.state, order
        if not order.is_open:
            self._open[order.account].pop(order.id, None)
            if state.archives_orders:
                state.unarchived.append(rows.order_row(order))
            kept.record = kept.signed = kept.session = None
            has_pending = any(fill.status in PENDING for fill in kept.fills.values())
            was_open = state.open.pop(order.id, None)
            if kept.is_reserved or has_pending or (was_open and order.venue_id):
                state.closed.pop(order.id, None)
                state.watched[order.id] = kept
            elif was_open:
                self._close(kept)
        self._index(kept)
        self._reserve(kept)

    def _index(self, kept: OrderRecord) -> None:
        order = kept.order
        if order.is_open:
            self._open[order.account][order.id] = kept
        if kept.is_reserved:
            self._events[order.account][order.market] = kept.event
        if order.state == "unknown":
            self.unknown[order.id] = kept
        else:
            self.unknown.pop(order.id, None)

    def _release(self, kept: OrderRecord) -> None:
        if kept.is_reserved:
            kept.is_reserved = False
            self._reserve(kept)
            self.announce(kept.order.account, kept.order.source, released=kept.order.client_id)

    def _reserve(self, kept: OrderRecord) -> None:
        self._position(kept)
        self.exposures.reserve(kept)
        self.reassess(kept.order.account, kept.event)

    def _close(self, kept: OrderRecord) -> None:
        if forgotten := remember(self.state.closed, kept.order.id, kept, MAX_CLOSED):
            self.state.retired.add(digest(forgotten.encode()))

    # Fills

    def _change_fill(self, entry: entries.FillChanged) -> None:
        report, kept = entry.fill, self.find(entry.fill.order)
        assert kept
        account, position = self.state.accounts[kept.order.account], self._position(kept)
        self._events[kept.order.account][kept.order.market] = kept.event
        known = kept.fills.get(report.id)
        was_booked = known is not None and known.status in BOOKED
        sign = int(report.status in BOOKED) - int(was_booked)  # 1 books it, -1 takes it back, and 0 moves no money
        fill = known or rows.fill_row(report, kept.order, entry.at_us)
        seqs = (*fill.seqs, account.seq + 1) if sign else fill.seqs
        fill = replace(fill, status=report.status, transaction=report.transaction or fill.transaction, seqs=seqs)
        kept.fills[fill.id] = fill
        self.state.unarchived.append(fill)

        if sign > 0:
            position.pending.pop(fill.id, None)
            account.realised += position.book(fill, kept.group)
        elif sign < 0:
            account.realised += position.take_back(fill)
        if fill.status == "confirmed":
            account.realised += position.confirm(fill)
            trade = commitment_of(fill)
            self.note_transfer(Transfer(entry.at_us, fill.token, -trade.cost, trade.shares))
        elif fill.status == "failed_for_good":
            del position.pending[fill.id]

        if sign:
            self._move_money(kept, fill, sign, entry.at_us)
        else:
            self.reassess(fill.account, kept.event)
        if known:
            news: dict[str, Any] = {"status": fill.status, "transaction": fill.transaction}
            account.fills = [replace(each, **news) if each.id == fill.id else each for each in account.fills]
        self.note_loss(fill.account)

    def _move_money(self, kept: OrderRecord, fill: FillRow, sign: int, at_us: int) -> None:
        """For a fill that is booked, or with a `sign` of -1 taken back."""
        account, order = self.state.accounts[fill.account], kept.order
        account.cash -= sign * commitment_of(fill).cost
        account.fees += sign * fill.fee
        if fill.maker:
            account.rebates += sign * rebate(kept.fee, kept.rebate_rate, fill.price, fill.size)
        message = rows.fill_message(fill, at_us)
        account.fills.append(message)
        del account.fills[:-MAX_FILLS]
        order = replace(
            order,
            filled=plain(order.filled + sign * fill.size),
            notional=plain(order.notional + sign * fill.notional),
            fees=plain(order.fees + sign * fill.fee),
            updated_us=at_us,
        )
        if sign > 0 and (state := state_after_fill(order)) != order.state:
            order = replace(order, state=state, reason=None, detail=None)
        if order.state == "filled":
            kept.is_reserved = False
        lot = self._position(kept).lots.get(fill.token) or Lot(kept.group, fill.market, fill.slug, fill.outcome)
        self._update(kept, order)
        position, may_fill = rows.position_of(fill.token, lot), _if_it_may_fill(kept)
        self.announce(fill.account, order.source, order=order, fill=message, position=position, may_fill=may_fill)

    def note_transfer(self, transfer: Transfer) -> None:
        if wallet := self.state.wallet:
            if wallet.cash is not None:
                wallet.cash += transfer.cash
            wallet.recent.append(transfer)
            while wallet.recent[0].at_us < transfer.at_us - RECENT_US:
                del wallet.recent[0]

    # Payouts and adjustments

    def _pay(self, name: str, record: Market, at_us: int) -> None:
        """Pay the shares that are certain, and the difference if earlier ones were paid by another result."""
        account, payouts = self.state.accounts[name], record.final_payouts() or {}
        paid_market = account.paid_markets.get(record.market)
        correction = paid_market.worth(payouts) - paid_market.paid if paid_market else ZERO
        account.closed_loss += max(ZERO, -correction)
        event = self._events[name].get(record.market) or (
            paid_market.event if paid_market else self.event_of(name, record)
        )
        paid = {}
        if position := account.events.get(event):
            paid = position.pay(record, payouts)
            if correction:
                position.contenders = None
            self.reassess(name, event)
        for token, (lot, shares) in paid.items():
            paid_market = paid_market or PaidMarket(event, lot.group, lot.slug, {})
            paid_market.shares[token] = paid_market.shares.get(token, ZERO) + shares.size
        if paid_market is None or not (paid or correction):
            return
        remember(account.paid_markets, record.market, paid_market, MAX_REMEMBERED)
        payout = Payout(
            account=name,
            mode=self.state.mode,
            market=record.market,
            slug=paid_market.slug,
            cost=plain(total(shares.cost for _, shares in paid.values())),
            payout=plain(paid_market.worth(payouts) - paid_market.paid),
            at_us=at_us,
            correction=bool(correction),
            size=plain(total(shares.size for _, shares in paid.values())),
            winner=next((each.name for each in record.outcomes if payouts.get(each.token) == "1"), None),
            seq=account.seq + 1,
        )
        paid_market.paid += payout.payout
        paid_market.payouts += 1
        account.cash += payout.payout
        account.realised += payout.payout - payout.cost
        if self.state.wallet:
            sizes = {token: shares.size for token, (_, shares) in paid.items()}
            self.conversions.add_winnings(record, payout, sizes)
        self.note_loss(name)
        key = f"{account.opened_us}/{name}/{record.market}/{paid_market.payouts}"
        self.state.unarchived.append(rows.payout_row(payout, key))
        unpaid = [rows.position_of(token, lot) for token, lot in self.lots_in(name, record.market).items() if lot.size]
        self.announce(name, record.source, payout=payout, unpaid=unpaid)

    def _set_budget(self, entry: entries.BudgetSet) -> None:
        account = self.state.accounts[entry.account]
        change = entry.budget - account.budget
        account.budget, account.asked_budget = entry.budget, entry.asked
        account.cash += change
        if change:
            self._note_adjustment("budget", entry.at_us, entry.account, f"{entry.budget}", cash=plain(change))

    def _delete(self, entry: entries.AccountDeleted) -> None:
        """Its orders' ids stay in use, so that a retry places nothing."""
        account = self.state.accounts.pop(entry.account)
        self._open.pop(entry.account, None)
        self._events.pop(entry.account, None)
        for name in [name for name, kept in self.state.closed.items() if kept.order.account == entry.account]:
            del self.state.closed[name]
            self.state.retired.add(digest(name.encode()))
        self.conversions.retire(entry.account)
        self.exposures.reassess_all()
        cost = total(lot.cost for lot in account.lots.values())
        self._note_adjustment("deleted", entry.at_us, entry.account, "", cash=plain(-account.cash), cost=plain(-cost))

    def _write_off(self, entry: entries.SharesWrittenOff) -> None:
        """Their cost is a realised loss. It is no result of trading, so today's loss stays as it is."""
        account, token = self.state.accounts[entry.account], entry.token
        event, position = next((event, each) for event, each in account.events.items() if token in each.lots)
        lot, cost = position.lots[token], position.certain(token).cost_of(entry.size)
        loss_before = account.closed_loss + self.exposures.of_account(entry.account).loss
        position.remove(token, Shares(entry.size, cost), proceeds=cost)
        account.realised -= cost
        self.reassess(entry.account, event)
        account.closed_loss = loss_before - self.exposures.of_account(entry.account).loss
        about = {"market": lot.market, "slug": lot.slug, "token": token, "outcome": lot.outcome}
        amounts = {"size": plain(-entry.size), "cost": plain(-cost)}
        self._note_adjustment("shares", entry.at_us, entry.account, token, **about, **amounts)
        self.announce(entry.account, self.state.sources[0], position=rows.position_of(token, lot))

    def _change_wallet(
        self,
        entry: entries.WalletCashSet | entries.OutsideSplitFound | entries.ShortfallChanged | entries.OutsideSharesSet,
    ) -> None:
        wallet = self.state.wallet
        assert wallet
        if isinstance(entry, entries.WalletCashSet):
            if entry.kind and wallet.cash is not None:
                self._note_adjustment(entry.kind, entry.at_us, None, "", cash=plain(entry.cash - wallet.cash))
            if entry.kind in (None, "withdrawal"):
                wallet.accepted_us = entry.at_us
            wallet.cash = entry.cash
        elif isinstance(entry, entries.OutsideSplitFound):
            split = entry.split
            remember(wallet.outside_splits, split.id, split.at_us, MAX_REMEMBERED)
            self.note_transfer(Transfer(entry.at_us, "", -split.size, ZERO))
            amounts = {"cash": plain(-split.size), "size": plain(split.size)}
            self._note_adjustment("outside_split", entry.at_us, None, split.id, market=split.market, **amounts)
        elif isinstance(entry, entries.OutsideSharesSet):
            change = entry.size - wallet.outside_shares.pop(entry.token, ZERO)
            self._note_adjustment("shares", entry.at_us, None, entry.token, token=entry.token, size=plain(change))
            if entry.size:
                remember(wallet.outside_shares, entry.token, entry.size, MAX_REMEMBERED)
        elif entry.detail is None:
            del wallet.shortfalls[entry.asset]
        else:
            wallet.shortfalls[entry.asset] = entry.detail

    def _note_adjustment(self, kind: AdjustmentKind, at_us: int, account: str | None, of: str, **fields: Any) -> None:
        """`of` tells it from others of its kind at the same time."""
        key = f"{at_us}/{self.state.mode}/{account or ''}/{kind}/{of}"
        row = AdjustmentRow(key=key, at_us=at_us, mode=self.state.mode, account=account, kind=kind, **fields)
        self.state.unarchived.append(row)

    # The day's loss

    def _begin_day(self, day: int) -> None:
        state = self.state
        state.day, state.unassigned_loss, state.deepest_loss = day, ZERO, ZERO
        for account in state.accounts.values():
            account.closed_loss = account.deepest_loss = ZERO
            for position in account.events.values():
                position.begin_day()
        self.exposures.reassess_all()

    def note_loss(self, name: str) -> None:
        account = self.state.accounts[name]
        account.deepest_loss = max(account.deepest_loss, self.exposures.loss(name))
        self.state.deepest_loss = max(self.state.deepest_loss, self.exposures.total_loss())

    def _position(self, kept: OrderRecord) -> EventPosition:
        events = self.state.accounts[kept.order.account].events
        if (position := events.get(kept.event)) is None:
            position = events[kept.event] = EventPosition(kept.exclusive)
        return position

    def reassess(self, name: str, event: str) -> None:
        """An event in which nothing is left is dropped, and only its part of today's loss is kept."""
        account = self.state.accounts[name]
        position = account.events[event]
        if not (position.lots or position.pending or position.converting or self.exposures.orders(name, event)):
            account.closed_loss += EventLoss(position).today(())
            del account.events[event]
            self._forget_markets(name, event, position.exclusive)
        self.exposures.reassess(name, event)

    def _forget_markets(self, name: str, event: str, exclusive: bool) -> None:
        events = self._events[name]
        markets = [market for market, each in events.items() if each == event] if exclusive else [event]
        for market in markets:
            events.pop(market, None)

    def announce(self, name: str, source: str, **news: Any) -> None:
        account = self.state.accounts[name]
        account.seq += 1
        money: dict[str, Any] = {"cash": shown_cash(account), "realised": plain(account.realised)}
        money["due"] = plain(account.due)
        self._out.append(AccountUpdate(source=source, account=name, seq=account.seq, **money, **news))


def _if_it_may_fill(kept: OrderRecord) -> Order | None:
    """The order, if it has ended and is still reserved."""
    return kept.order if kept.is_reserved and not kept.order.is_open else None


def shown_cash(account: AccountState) -> Decimal:
    """An account whose budget was lowered below what it has spent has no cash until it is within that again."""
    return plain(max(ZERO, account.cash))
