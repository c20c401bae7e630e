"""Users' wallets and orders: matching against the true books, settlement, heartbeats and the user channel.

A resting order is not shown in the public book, and users do not trade with each other. It is filled by a
simulated taker who trades at its price or a worse one, and by a book that crosses it.
"""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import ROUND_FLOOR, ROUND_HALF_EVEN, Decimal
from typing import Any, NamedTuple

from polybus.runtime.config.sim import SimSettings
from polybus.runtime.pacing import TokenBucket
from polybus.sim.book import ASK, BID, MIN_ORDER_SIZE, ONE, PRICE_TEXT, TrueBook, beyond, mirror, size_text
from polybus.sim.catalogue import CRYPTO, SPORTS, SimMarket, digest
from polybus.sim.faults import Faults
from polybus.sim.matching import MatchingEngine
from polybus.sim.timeline import Timeline

Json = dict[str, Any]
ZERO = Decimal(0)
MICRO = Decimal("0.000001")
FEE_UNIT = Decimal("0.00001")
MIN_MARKETABLE_PURCHASE = 1
CRYPTO_DELAY_MS = 150
SPORTS_DELAY_MS = 1000
HEARTBEAT_MS = 10_000
GTD_AHEAD_SECS = 170
"""The SDK asks for 180, and the order takes a while to arrive."""
GTD_EARLY_SECS = 60
STRANGER = "0x" + "5" * 40


class OrderRefused(Exception):
    def __init__(self, status: int, message: str, **more: object) -> None:
        super().__init__(message)
        self.status, self.body = status, {"error": message, **more}


@dataclass(eq=False)
class SimWallet:
    """`cash` and `shares` change when a trade is confirmed."""

    address: str
    cash: Decimal
    shares: defaultdict[str, Decimal] = field(default_factory=lambda: defaultdict(Decimal))
    trades: list["WalletTrade"] = field(default_factory=list)
    unsettled: list["WalletTrade"] = field(default_factory=list)
    order_limit: TokenBucket = field(default_factory=lambda: TokenBucket(40, 60))
    cancel_limit: TokenBucket = field(default_factory=lambda: TokenBucket(80, 120))


@dataclass(eq=False, kw_only=True)
class UserOrder:
    id: str
    key: str
    wallet: SimWallet
    market: SimMarket
    outcome: int
    side: str
    price: int
    size: Decimal
    amount: Decimal | None = None
    """What a FOK or FAK buy spends."""
    kind: str = "GTC"
    post_only: bool = False
    expiration: int = 0
    status: str = "DELAYED"
    matched: Decimal = ZERO
    received_ms: float = 0
    expected_fee: Decimal = ZERO
    """The taker's fee on what it would have matched when it arrived."""

    @property
    def can_rest(self) -> bool:
        return self.kind in ("GTC", "GTD")

    @property
    def token(self) -> str:
        return self.market.tokens[self.outcome]

    @property
    def book_side(self) -> int:
        """Where it would rest in the first outcome's book."""
        return (BID if self.side == "BUY" else ASK) ^ self.outcome

    @property
    def book_price(self) -> int:
        return mirror(self.price, self.outcome)

    def json(self) -> Json:
        return {
            "id": self.id,
            "owner": self.key,
            "maker_address": self.wallet.address,
            "market": self.market.id,
            "asset_id": self.token,
            "outcome": self.market.outcomes[self.outcome],
            "side": self.side,
            "price": PRICE_TEXT[self.price],
            "original_size": size_text(self.size),
            "size_matched": size_text(self.matched),
            "order_type": self.kind,
            "status": self.status,
            "created_at": int(self.received_ms / 1000),
            "expiration": str(self.expiration),
        }


class Match(NamedTuple):
    """Shares at a price of the order's own outcome."""

    price: int
    size: Decimal

    @property
    def value(self) -> Decimal:
        """The money that changes hands, in whole millionths."""
        return (self.size * self.price / ONE).quantize(MICRO, ROUND_HALF_EVEN)


@dataclass(eq=False)
class WalletTrade:
    order: UserOrder
    cash: Decimal
    shares: Decimal
    """This and `cash` are what the wallet gains."""
    json: Json


class OrderEngine:
    """Orders come here once their signatures are checked. Whatever is refused raises `OrderRefused`."""

    def __init__(self, settings: SimSettings, timeline: Timeline, engine: MatchingEngine, faults: Faults) -> None:
        self.wallets: dict[str, SimWallet] = {}
        self.orders: dict[str, UserOrder] = {}
        self.open: dict[str, UserOrder] = {}
        self.posts: Counter[str] = Counter()
        """How often each order was posted, whatever came of it."""
        self.listeners: dict[Callable[[Json | None], None], str] = {}
        """Each user socket, with its API key. It is given None when it is cut."""
        self._settings, self._timeline, self._engine, self._faults = settings, timeline, engine, faults
        self._random = random.Random(f"orders {settings.seed}")
        self._numbers = itertools.count(1)
        self._heartbeats: dict[str, str] = {}
        self._matching = False
        engine.on_change, engine.on_trade, engine.on_remove = self._book_changed, self._traded, self._market_ended

    def wallet(self, address: str) -> SimWallet:
        """A new one is funded."""
        return self.wallets.setdefault(address.lower(), SimWallet(address, self._settings.wallet_cash))

    def is_approved(self, side: str) -> bool:
        """A buy needs an approval for cash, and a sale one for shares."""
        return all(side == "BUY" and each.fault.variant == "shares" for each in self._faults.covering("no_approval"))

    def place(self, order: UserOrder, reply: Callable[[Json | OrderRefused], None]) -> None:
        """`reply` is called once, which for a taker in a crypto market is after the taker delay."""
        self.posts[order.id] += 1
        try:
            book = self._admit(order)
        except OrderRefused as refusal:
            return reply(refusal)
        self.orders[order.id] = self.open[order.id] = order
        order.received_ms = order.received_ms or self._timeline.now
        marketable, tag = bool(self._matches(order, book)), order.market.tag
        if marketable and tag is CRYPTO:
            self._timeline.after(CRYPTO_DELAY_MS, lambda: reply(self._execute(order)))
        elif marketable and tag is SPORTS:
            self._timeline.after(SPORTS_DELAY_MS, lambda: self._execute(order))
            reply(_accepted(order, "delayed"))
        else:
            reply(self._execute(order))
        return None

    def cancel(self, wallet: SimWallet, ids: list[str]) -> Json:
        self._check_mode(None)
        if not wallet.cancel_limit.take(self._timeline.now / 1000, len(ids)):
            raise self._rate_limited("cancel_rate")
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

    def resting(self, key: str) -> list[UserOrder]:
        return [order for order in self.open.values() if order.key == key and order.status == "LIVE"]

    # Admission

    def _admit(self, order: UserOrder) -> TrueBook:
        self._check_mode(order)
        if not order.wallet.order_limit.take(self._timeline.now / 1000):
            raise self._rate_limited("order_rate")
        if order.id in self.orders:
            raise OrderRefused(400, f"order {order.id} is invalid. Duplicated.")
        if (book := self._engine.book(order.market)) is None:
            raise OrderRefused(400, "the market is not yet ready to process new orders")
        if order.price % book.tick or not 0 < order.price < ONE:
            raise OrderRefused(400, f"order {order.id} is invalid. Price breaks minimum tick size rule")
        if order.can_rest and order.size < MIN_ORDER_SIZE:
            raise OrderRefused(400, f"order {order.id} is invalid. Size lower than the minimum: {MIN_ORDER_SIZE}")
        too_soon = order.expiration < self._timeline.now / 1000 + GTD_AHEAD_SECS
        if too_soon if order.kind == "GTD" else order.expiration:
            raise OrderRefused(400, "invalid expiration")
        matches = self._matches(order, book)
        if order.post_only and matches:
            raise OrderRefused(400, "invalid post-only order: order crosses book")
        marketable = bool(matches) or not order.can_rest
        if marketable and order.side == "BUY" and _cost(order) < MIN_MARKETABLE_PURCHASE:
            raise OrderRefused(400, "invalid amount for a marketable BUY order, min size: $1")
        order.expected_fee = sum((_fee(order.market, each) for each in matches), ZERO)
        if not self.is_approved(order.side) or _needs(order) > self._available(order):
            raise OrderRefused(400, "not enough balance / allowance")
        return book

    def _check_mode(self, order: UserOrder | None) -> None:
        """None stands for a cancel."""
        if order and self._faults.trigger("geoblock"):
            raise OrderRefused(403, "Trading restricted in your region")
        active = self._faults.trigger("restriction")
        mode = active and (active.fault.variant or "restarting")
        if mode == "restarting":
            raise OrderRefused(425, "the matching engine is restarting")
        if mode == "disabled":
            raise OrderRefused(503, "Trading is currently disabled")
        if mode == "rate_limited":
            raise OrderRefused(429, "Too Many Requests", retry_after_seconds=1)
        if order and mode == "cancel_only":
            raise OrderRefused(503, "Trading is currently cancel-only")
        if order and mode == "post_only" and not order.post_only:
            message = "post-only mode: only post-only orders and cancels are allowed"
            raise OrderRefused(503, message, code="post_only_mode", retry_after_seconds=2)

    def _rate_limited(self, provocation: str) -> OrderRefused:
        self._engine.channel.provocations[provocation] += 1
        return OrderRefused(429, "Too Many Requests", retry_after_seconds=1)

    def _available(self, order: UserOrder) -> Decimal:
        """Cash for a buy and shares for a sale, less what open orders and unsettled trades will take."""
        wallet, buying = order.wallet, order.side == "BUY"

        def competes(other: UserOrder) -> bool:
            return other.wallet is wallet and other.side == order.side and (buying or other.token == order.token)

        owed = sum(-(trade.cash if buying else trade.shares) for trade in wallet.unsettled if competes(trade.order))
        reserved = sum(_needs(other) for other in self.open.values() if competes(other))
        return (wallet.cash if buying else wallet.shares.get(order.token, ZERO)) - owed - reserved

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
        shares, money, found = order.size - order.matched, order.amount, []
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
            money = None if money is None else money - match.value
        return found

    def _execute(self, order: UserOrder) -> Json | OrderRefused:
        book = self._engine.book(order.market)
        matches = self._matches(order, book) if book else []
        shares, value = sum((each.size for each in matches), ZERO), _value(matches)
        whole = shares == order.size if order.amount is None else order.amount - value <= MICRO
        if book is None or (order.kind == "FOK" and not whole) or (order.kind == "FAK" and not matches):
            self._end(order, "CANCELED")
            if order.kind == "FOK":
                return OrderRefused(400, "order couldn't be fully filled. FOK orders are fully filled or killed.")
            return OrderRefused(400, "no orders found to match with FAK order." if book else "the market is closed")
        meets_itself = self._own_best(order) is not None
        order.status = "LIVE"
        if order.can_rest and not (whole or meets_itself):
            self._publish_order(order, "PLACEMENT")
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
                size -= (taken := min(size, order.size - order.matched))
                self._fill(order, [Match(order.price, taken)], maker=True)

    def _book_changed(self, book: TrueBook) -> None:
        for order in self._resting_in(book):
            if matches := self._matches(order, book):
                self._consume(book, order, matches)
                self._fill(order, [Match(order.price, sum((each.size for each in matches), ZERO))], maker=True)

    def _market_ended(self, market: SimMarket) -> None:
        for order in [each for each in self.open.values() if each.market is market and each.status == "LIVE"]:
            self._end(order, "CANCELED_MARKET_RESOLVED")

    def _end(self, order: UserOrder, status: str) -> None:
        if self.open.pop(order.id, None):
            order.status = status
            self._publish_order(order, "UPDATE" if status == "MATCHED" else "CANCELLATION")

    # Trades

    def _fill(self, order: UserOrder, matches: list[Match], *, maker: bool) -> None:
        shares, value = sum((each.size for each in matches), ZERO), _value(matches)
        fee = ZERO if maker else sum((_fee(order.market, each) for each in matches), ZERO)
        gains = (-value - fee, shares) if order.side == "BUY" else (value - fee, -shares)
        trade = WalletTrade(order, *gains, self._trade_json(order, matches, shares, maker=maker))
        order.matched += shares
        order.wallet.trades.append(trade)
        order.wallet.unsettled.append(trade)
        self._publish(order.key, {"event_type": "trade", **trade.json})
        if order.amount is None and order.matched == order.size:
            self._end(order, "MATCHED")
        else:
            self._publish_order(order, "UPDATE")
        failing = self._faults.trigger("fail_settlement", market=order.market.id)
        delay_ms = self._settings.settlement_ms
        if failing:
            self._timeline.after(delay_ms, lambda: self._settle(trade, "FAILED"))
        if not failing or failing.fault.variant == "then_confirm":
            later_ms = delay_ms + failing.fault.ms if failing else 0
            self._timeline.after(delay_ms + later_ms, lambda: self._settle(trade, "CONFIRMED"))

    def _trade_json(self, order: UserOrder, matches: list[Match], shares: Decimal, *, maker: bool) -> Json:
        def party(match: Match, *, ours: bool) -> Json:
            """The other party trades our outcome on the other side, or the other outcome on our side."""
            flipped = 0 if ours else self._random.getrandbits(1)
            outcome = order.outcome ^ flipped
            return {
                "order_id": order.id if ours else f"0x{self._new_id()}",
                "owner": order.key if ours else "",
                "maker_address": order.wallet.address if ours else STRANGER,
                "asset_id": order.market.tokens[outcome],
                "outcome": order.market.outcomes[outcome],
                "side": order.side if ours or flipped else {"BUY": "SELL", "SELL": "BUY"}[order.side],
                "price": PRICE_TEXT[mirror(match.price, flipped)],
                "matched_amount": size_text(match.size),
            }

        taker, now = party(matches[-1], ours=not maker), str(self._timeline.ms // 1000)
        return {
            **{name: taker[name] for name in ("owner", "maker_address", "asset_id", "outcome", "side", "price")},
            "id": self._new_id()[:32],
            "taker_order_id": taker["order_id"],
            "market": order.market.id,
            "size": size_text(shares),
            "trader_side": "MAKER" if maker else "TAKER",
            "maker_orders": [party(each, ours=maker) for each in matches],
            "status": "MATCHED",
            "fee_rate_bps": "0",
            "bucket_index": 0,
            "transaction_hash": "",
            "match_time": now,
            "last_update": now,
        }

    def _settle(self, trade: WalletTrade, status: str) -> None:
        wallet = trade.order.wallet
        if trade in wallet.unsettled:
            wallet.unsettled.remove(trade)
        trade.json = trade.json | {"status": status, "last_update": str(self._timeline.ms // 1000)}
        if status == "CONFIRMED":
            trade.json["transaction_hash"] = f"0x{self._new_id()}"
            wallet.cash += trade.cash
            wallet.shares[trade.order.token] += trade.shares
        self._publish(trade.order.key, {"event_type": "trade", **trade.json})

    # The user channel

    def _publish_order(self, order: UserOrder, kind: str) -> None:
        self._publish(order.key, {"event_type": "order", "type": kind, **order.json()})

    def _publish(self, key: str, event: Json) -> None:
        def send(message: Json | None) -> None:
            for listener in [each for each, owner in self.listeners.items() if owner == key]:
                listener(message)

        active = self._faults.trigger("user_event")
        variant = active and (active.fault.variant or "lose")
        if variant in (None, "repeat", "cut"):
            send(None if variant == "cut" else event)
        if active and variant in ("repeat", "delay"):
            self._timeline.after(self._random.uniform(0, active.fault.ms), lambda: send(event))

    def _new_id(self) -> str:
        return digest(self._settings.seed, "trading", next(self._numbers))


def _value(matches: list[Match]) -> Decimal:
    return sum((each.value for each in matches), ZERO)


def _fee(market: SimMarket, match: Match) -> Decimal:
    price = Decimal(match.price) / ONE
    return (match.size * Decimal(str(market.tag.fee_rate or 0)) * price * (1 - price)).quantize(FEE_UNIT, ROUND_FLOOR)


def _cost(order: UserOrder) -> Decimal:
    """The most that the rest of a purchase costs, before fees."""
    if order.amount is not None:
        return order.amount
    return (order.size - order.matched) * order.price / ONE


def _needs(order: UserOrder) -> Decimal:
    """Shares for a sale, and cash for a purchase. An order that rests pays no more fees."""
    if order.side == "SELL":
        return order.size - order.matched
    return _cost(order) + (order.expected_fee if order.status == "DELAYED" else ZERO)


def _accepted(order: UserOrder, status: str, making: Decimal | None = None, taking: Decimal | None = None) -> Json:
    amounts = {"makingAmount": size_text(making) if making else "", "takingAmount": size_text(taking) if taking else ""}
    return {"success": True, "errorMsg": "", "orderID": order.id, "status": status, **amounts}
