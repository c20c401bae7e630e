"""Users' orders: placing, matching against the true books, cancels, heartbeats, and the reads of an account.

A resting order is not shown in the public book, and users do not trade with each other. It is filled by a
simulated taker who trades at its price or a worse one, and by a book that crosses it.
"""

import itertools
import random
from collections import Counter
from collections.abc import Callable
from decimal import ROUND_FLOOR, Decimal

from polybus.runtime.config.sim import SimSettings
from polybus.sim.admission import Admission
from polybus.sim.balances import Balances
from polybus.sim.book import BID, ONE, TrueBook, beyond, mirror, size_text
from polybus.sim.catalogue import CRYPTO, SPORTS, SimMarket, digest
from polybus.sim.dust import Dust
from polybus.sim.faults import MISLEADING_ERRORS, Faults
from polybus.sim.matching import MatchingEngine
from polybus.sim.settlement import Settlement
from polybus.sim.timeline import Timeline
from polybus.sim.user_channel import UserChannel
from polybus.sim.user_rows import UserRows
from polybus.sim.wallets import (
    MICRO,
    Json,
    Match,
    OrderRefused,
    SimWallet,
    UserOrder,
    total_fee,
    total_money,
    total_size,
)

CRYPTO_DELAY_MS = 150
SPORTS_DELAY_MS = 1000
HEARTBEAT_MS = 10_000
GTD_EARLY_SECS = 60
OWNERS_KEY = "by-hand"
"""The API key with which a wallet's owner trades by hand."""
FOK_KILLED = "order couldn't be fully filled. FOK orders are fully filled or killed."
FAK_KILLED = "no orders found to match with FAK order. FAK orders are partially filled or killed if no match is found."

Answer = Callable[[Json | OrderRefused], None]


class OrderEngine:
    """Orders come here once their signatures are checked. Whatever is refused raises `OrderRefused`.

    The attributes are the exact truth. The methods give what the venue's routes answer, quirks and faults included.
    """

    def __init__(self, settings: SimSettings, timeline: Timeline, engine: MatchingEngine, faults: Faults) -> None:
        self._settings, self._timeline, self._engine, self._faults = settings, timeline, engine, faults
        self._rows, self._dust = UserRows(settings), Dust(settings)
        self.balances = Balances(settings, timeline, faults)
        self._channel = UserChannel(settings, timeline, faults, self._rows)
        self._admission = Admission(timeline, faults, self.balances, engine.channel.provocations)
        self._settlement = Settlement(settings, timeline, faults, self.balances, self._channel, self._rows, self._dust)
        self._random = random.Random(f"replies {settings.seed}")
        self._numbers = itertools.count(1)
        self._heartbeats: dict[str, str] = {}
        self._matching = False

        self.wallets: dict[str, SimWallet] = {}
        self.orders: dict[str, UserOrder] = {}
        self.open: dict[str, UserOrder] = {}
        self.posts: Counter[str] = Counter()
        """How often each order was posted, whatever came of it."""
        self.listeners = self._channel.listeners
        """Each user socket, with its API key. It is given None when it is cut."""

        engine.on_change, engine.on_trade = self._book_changed, self._traded
        engine.on_remove = lambda market: self._cancel_resting(market, "CANCELED_MARKET_RESOLVED")
        engine.on_clear = lambda market: self._cancel_resting(market, "CANCELED")

    def wallet(self, address: str) -> SimWallet:
        """A new one is funded."""
        return self.wallets.setdefault(address.lower(), SimWallet(address, self._settings.wallet_cash))

    def resting(self, key: str) -> list[UserOrder]:
        return [order for order in self.open.values() if order.key == key and order.status == "LIVE"]

    # Requests

    def place(self, order: UserOrder, reply: Answer) -> None:
        """`reply` is called once, which for a taker in a crypto market is after the taker delay."""
        self.posts[order.id] += 1
        if self._has_error(order, "timed_out"):
            reply(OrderRefused(500, "order timed out"))
        elif variant := self._has_error(order, *MISLEADING_ERRORS):
            if self._random.getrandbits(1):
                self._submit(order, lambda result: None)
            reply(OrderRefused(*MISLEADING_ERRORS[variant]))
        else:
            self._submit(order, reply)

    def cancel(self, wallet: SimWallet, ids: list[str]) -> Json:
        self._admission.check_cancel(wallet, len(ids))
        cancelled, others = [], {}
        for name in ids:
            order = self.open.get(name)
            if order is None or order.wallet is not wallet:
                others[name] = "order can't be found - already canceled or matched"
            elif order.status == "DELAYED":
                others[name] = "order is delayed and can't be canceled"
            else:
                self._end(order, "CANCELED")
                cancelled.append(name)
        return {"canceled": cancelled, "not_canceled": others}

    def heartbeat(self, key: str, given: str) -> str:
        """The next id. Unless it comes back in time, the key's orders are cancelled."""
        if given != (expected := self._heartbeats.get(key, "")):
            raise OrderRefused(400, "Invalid Heartbeat ID", error_msg="Invalid Heartbeat ID", heartbeat_id=expected)
        self._heartbeats[key] = issued = self._new_id()[:32]

        def expire() -> None:
            if self._heartbeats.get(key) == issued:
                del self._heartbeats[key]
                for order in self.resting(key):
                    self._end(order, "CANCELED")

        self._timeline.after(HEARTBEAT_MS, expire)
        return issued

    # Reads

    def order_rows(self, key: str) -> list[Json]:
        """`/data/orders`: the key's resting orders."""
        listed = [
            order
            for order in self.resting(key)
            if not self._faults.trigger("omit_order", market=order.market.id, token=order.token)
        ]
        return [self._served(self._rows.order(order)) for order in listed]

    def order_row(self, key: str, name: str) -> Json | None:
        """`/data/order/{id}`. For an order that does not rest it raises a 404, or with `quirks` may give None."""
        order = self.open.get(name)
        if order and order.key == key and order.status == "LIVE":
            return self._served(self._rows.order(order))
        if self._settings.quirks and self._random.getrandbits(1):
            return None
        raise OrderRefused(404, "order not found")

    def trade_rows(self, wallet: SimWallet, after: int = 0) -> list[Json]:
        """`/data/trades`: the wallet's trades under any key, from the Unix second `after` on."""
        recent = [trade for trade in wallet.trades if int(trade.json["match_time"]) >= after]
        return [self._served(self._rows.listed_trade(trade)) for trade in recent]

    def balance(self, wallet: SimWallet, token: str | None = None) -> Json:
        """`/balance-allowance`: the cached cash, or a token's cached shares, in millionths."""
        return self.balances.row(wallet, token)

    def refresh_balance(self, wallet: SimWallet, token: str | None = None) -> None:
        """`/balance-allowance/update`, for the cash or for one token."""
        self.balances.refresh(wallet, token)

    def _served(self, row: Json) -> Json:
        active = self._faults.trigger("user_row", market=row["market"])
        return self._rows.spoiled(row, active.fault.variant or "unreadable") if active else row

    # What a wallet's owner does

    def transfer(self, wallet: SimWallet, token: str | None, amount: Decimal) -> None:
        self.balances.transfer(wallet, token, amount)

    def place_by_hand(
        self, wallet: SimWallet, market: SimMarket, outcome: int, side: str, size: Decimal, price: int | None
    ) -> UserOrder:
        """A GTC order at `price`, or without one a FAK at any price. It meets no `order_error` and has no dust."""
        book = self._book(market)
        any_price = ONE - book.tick if side == "BUY" else book.tick
        order = UserOrder(
            id=f"0x{self._new_id()}",
            key=OWNERS_KEY,
            wallet=wallet,
            market=market,
            outcome=outcome,
            side=side,
            price=price or any_price,
            size=size,
            kind="GTC" if price else "FAK",
        )
        if side == "SELL":
            self.balances.refresh(wallet, order.token)
        self._admit(order)
        self._start(order, lambda result: None)
        return order

    # Placing

    def _has_error(self, order: UserOrder, *variants: str) -> str | None:
        """The variant of `order_error` that takes effect on this order, if it is one of these."""
        active = self._faults.trigger_variant("order_error", variants, market=order.market.id)
        return active.fault.variant if active else None

    def _submit(self, order: UserOrder, reply: Answer) -> None:
        def answer(result: Json | OrderRefused) -> None:
            rests_unfilled = isinstance(result, dict) and result["status"] == "live"
            is_unmatched = rests_unfilled and self._has_error(order, "unmatched")
            reply(_accepted(order, "unmatched") if is_unmatched else result)

        try:
            self._admit(order)
        except OrderRefused as refusal:
            reply(refusal)
            return
        if self._has_error(order, "canceled"):
            self._end(order, "CANCELED")
            reply(_accepted(order, "canceled"))
        else:
            self._dust.add_to(order)
            self._start(order, answer)

    def _admit(self, order: UserOrder) -> None:
        self._admission.check_access(order)
        if order.id in self.orders:
            raise OrderRefused(400, f"order {order.id} is invalid. Duplicated.")
        book = self._book(order.market)
        matches = self._matches(order, book)
        order.expected_fee = total_fee(order.market, matches)
        self._admission.check_terms(order, book, crosses=bool(matches))
        self._admission.check_funds(order, self.open.values())
        if order.side == "SELL":
            self.balances.note_sale(order)
        self.orders[order.id] = self.open[order.id] = order
        order.received_ms = order.received_ms or self._timeline.now

    def _start(self, order: UserOrder, reply: Answer) -> None:
        """Execute an admitted order, after the taker delay if it has one."""
        marketable, tag = bool(self._matches(order, self._book(order.market))), order.market.tag
        if marketable and tag is CRYPTO:
            self._timeline.after(CRYPTO_DELAY_MS, lambda: reply(self._execute(order)))
        elif marketable and tag is SPORTS:
            self._timeline.after(SPORTS_DELAY_MS, lambda: self._execute(order))
            reply(_accepted(order, "delayed"))
        else:
            reply(self._execute(order))

    def _book(self, market: SimMarket) -> TrueBook:
        if (book := self._engine.book(market)) is None:
            raise OrderRefused(400, "the market is not yet ready to process new orders")
        return book

    # Matching

    def _own_best(self, order: UserOrder) -> int | None:
        """The best price at which the order would meet one of its own wallet's."""
        side = 1 - order.book_side
        prices = [
            other.book_price
            for other in self.open.values()
            if (other.wallet, other.market, other.book_side, other.status) == (order.wallet, order.market, side, "LIVE")
            and not beyond(side, order.book_price, other.book_price)
        ]
        return (max if side == BID else min)(prices, default=None)

    def _matches(self, order: UserOrder, book: TrueBook) -> list[Match]:
        side, own = 1 - order.book_side, self._own_best(order)
        limit = order.book_price if own is None else own
        shares, money, found = order.remaining, order.amount, []
        for level in sorted(book.sides[side], reverse=side == BID):
            if beyond(side, limit, level):
                break
            price = mirror(level, order.outcome)
            wanted = shares if money is None else (money * ONE / price).quantize(MICRO, ROUND_FLOOR)
            if not (size := min(wanted, Decimal(book.sides[side][level]))):
                break
            found.append(match := Match(price, size))
            if size == wanted:
                break
            shares -= size
            money = None if money is None else money - total_money([match])
        return found

    def _execute(self, order: UserOrder) -> Json | OrderRefused:
        book = self._engine.book(order.market)
        matches = self._matches(order, book) if book else []
        shares, value = total_size(matches), total_money(matches)
        whole = shares == order.remaining if order.amount is None else order.amount - value <= MICRO
        if book is None or (order.kind == "FOK" and not whole) or (order.kind == "FAK" and not matches):
            self._end(order, "CANCELED")
            if order.kind == "FOK":
                return OrderRefused(400, FOK_KILLED)
            return OrderRefused(400, FAK_KILLED if book else "the market is closed")
        meets_itself = self._own_best(order) is not None
        order.status = "LIVE"
        if order.can_rest and not (whole or meets_itself):
            self._channel.publish_order(order, "PLACEMENT")
        if matches:
            self._consume(book, order, matches)
            self._fill(order, matches, maker=False)
        if order.status == "LIVE" and (meets_itself or not order.can_rest):
            self._end(order, "MATCHED" if matches else "CANCELED")
        elif order.kind == "GTD":
            ends_ms = (order.expiration - GTD_EARLY_SECS) * 1000
            self._timeline.at(ends_ms, lambda: self._end(order, "CANCELED_EXPIRED_ORDER"))
        if not matches:
            return _accepted(order, "live")
        return _accepted(order, "matched", *((value, shares) if order.side == "BUY" else (shares, value)))

    def _consume(self, book: TrueBook, order: UserOrder, matches: list[Match]) -> None:
        side, self._matching = 1 - order.book_side, True
        for price, size in matches:
            level = mirror(price, order.outcome)
            if left := Decimal(book.sides[side][level]) - size:
                book.place(side, level, size_text(left))
            else:
                book.remove(side, level, taken=True)
            self._engine.commit_trade(book, side, level, size_text(size))
        self._matching = False

    def _resting_in(self, book: TrueBook) -> list[UserOrder]:
        if self._matching:
            return []
        orders = (each for each in self.open.values() if each.market.id == book.market.id and each.status == "LIVE")
        return sorted(orders, key=lambda each: each.book_price * (-1 if each.book_side == BID else 1))

    def _traded(self, book: TrueBook, side: int, price: int, size: Decimal) -> None:
        for order in self._resting_in(book):
            if size and order.book_side == side and not beyond(side, price, order.book_price):
                size -= (taken := min(size, order.remaining))
                self._fill(order, [Match(order.price, taken)], maker=True)

    def _book_changed(self, book: TrueBook) -> None:
        for order in self._resting_in(book):
            if matches := self._matches(order, book):
                self._consume(book, order, matches)
                self._fill(order, [Match(order.price, total_size(matches))], maker=True)

    def _cancel_resting(self, market: SimMarket, status: str) -> None:
        for order in [each for each in self.open.values() if each.market is market and each.status == "LIVE"]:
            self._end(order, status)

    def _end(self, order: UserOrder, status: str) -> None:
        if self.open.pop(order.id, None):
            order.status = status
            self._channel.publish_order(order, "UPDATE" if status == "MATCHED" else "CANCELLATION")

    def _fill(self, order: UserOrder, matches: list[Match], *, maker: bool) -> None:
        order.matched += total_size(matches)
        self._settlement.begin(order, matches, maker=maker)
        if order.amount is None and not order.remaining:
            self._end(order, "MATCHED")
        else:
            self._channel.publish_order(order, "UPDATE")

    def _new_id(self) -> str:
        return digest(self._settings.seed, "requests", next(self._numbers))


def _accepted(order: UserOrder, status: str, making: Decimal | None = None, taking: Decimal | None = None) -> Json:
    amounts = {"makingAmount": size_text(making) if making else "", "takingAmount": size_text(taking) if taking else ""}
    return {"success": True, "errorMsg": "", "orderID": order.id, "status": status, **amounts}
