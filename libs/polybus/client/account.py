"""A bot's account on the trader: orders, quotes, merges and splits, and what has come of them."""

import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from itertools import count
from typing import Unpack

from msgspec.structs import asdict, replace

from polybus.book.money import LOT, ZERO, round_down, total
from polybus.client.account_link import AccountLink
from polybus.client.orders import Ask, Bid, NewOrder, Number, OrderOptions, as_decimal
from polybus.client.quoter import NOTHING_SENT, RESTING, MarketQuoter, Quoted, Requests
from polybus.client.timeline import ClientTimeline
from polybus.client.views import MarketBook, OutcomeBook
from polybus.runtime.bus.connection import Unavailable
from polybus.wire import accounts
from polybus.wire.accounts import (
    MAX_BATCH,
    AccountReport,
    Accounts,
    AccountsRequest,
    Cancelling,
    CancelOrders,
    Conversion,
    Convert,
    Fill,
    Mode,
    Order,
    OrderTerms,
    PlaceBatch,
    Placed,
    PlaceOrder,
    Session,
)
from polybus.wire.errors import NOT_READY, RequestError

SEND_WITHIN_US = 2_000_000
CONVERT_WITHIN_US = 10_000_000
CLOSE_SLIPPAGE = Decimal("0.05")
CANCEL_SECS = 5

_TOKEN = re.compile(r"[0-9]{40,78}")


class Account:
    """A bot's account on the trader, made by `Client.account`.

    Its orders, positions and cash are kept current between your `await`s. A call raises `TypeError` or `ValueError` for
    an argument that it does not understand, and `RequestError` if the trader refuses it.
    """

    def __init__(self, timeline: ClientTimeline, link: AccountLink, is_followed: Callable[[str], bool]) -> None:
        """`is_followed` says whether a token belongs to a market of one of the client's feeds."""
        self.name = link.name
        self.streams = link.streams
        """They get each `Order`, `Fill`, `Payout` and `Conversion`, and a `Gap` where some may be missing."""
        self._timeline, self._link, self._state, self._is_followed = timeline, link, link.state, is_followed
        opened_us = timeline.now_us()
        self._ids = (f"{opened_us:x}-{number}" for number in count(1))
        self._quoters: dict[str, MarketQuoter] = {}
        link.on_fill = self._note_fill

    @property
    def mode(self) -> Mode:
        """`paper` or `live`."""
        return self._state.report.mode

    @property
    def budget(self) -> Decimal:
        """The money that the account was given."""
        return self._state.report.budget

    @property
    def cash(self) -> Decimal:
        """The budget, plus what the account has received, less what it has paid."""
        return self._state.cash

    @property
    def due(self) -> Decimal:
        """The part of `cash` that is live winnings, which cannot be spent until they are redeemed."""
        return self._state.due

    @property
    def realised(self) -> Decimal:
        """The profit on shares that were sold or paid, after fees."""
        return self._state.realised

    def open_orders(self, of: MarketBook | OutcomeBook | None = None) -> list[Order]:
        """Those that may yet fill, oldest first: all, or those in one market or outcome."""
        if isinstance(of, MarketBook):
            return list(self._state.orders_in(of.market))
        if isinstance(of, OutcomeBook):
            return [order for order in self._state.orders_in(of.market.market) if order.token == of.token]
        if of is not None:
            raise TypeError(f'open_orders takes a book or an outcome, such as book["Yes"], and not {of!r:.80}')
        return list(self._state.orders.values())

    def position(self, outcome: OutcomeBook | str) -> Decimal:
        """The shares held of an outcome, such as `book["Yes"]`, or of a token. Anything else is an error."""
        token = outcome.token if isinstance(outcome, OutcomeBook) else outcome
        remedy = 'position takes an outcome, such as book["Yes"], or a token'
        if not isinstance(token, str):
            raise TypeError(f"{remedy}, and not {outcome!r:.80}")
        if held := self._state.positions.get(token):
            return held.size
        if isinstance(outcome, str) and not (_TOKEN.fullmatch(token) or self._is_followed(token)):
            raise ValueError(f"{remedy}, and {token!r:.80} is no token of a market that is followed")
        return Decimal(0)

    def pairs(self, book: MarketBook) -> Decimal:
        """The pairs of both outcomes that it holds in a market, less those that are being merged."""
        _require_book("pairs", book)
        held = min((self.position(outcome) for outcome in book.outcomes), default=ZERO)
        return max(ZERO, held - self._merging(book))

    async def buy(
        self,
        outcome: OutcomeBook,
        *,
        price: Number,
        size: Number | None = None,
        amount: Number | None = None,
        **options: Unpack[OrderOptions],
    ) -> Order:
        """Buy `size` shares of an outcome at `price` or less, and return the order once it is stored.

            order = await account.buy(book["Up"], size=10, price="0.45", post_only=True)

        - `time_in_force` is `GTC` by default, or `GTD`, `FOK` or `FAK`. A `GTD` order needs `expires_ms`.
        - `post_only` has the order rejected if it would cross the book.
        - `amount` gives a `FOK` or `FAK` order the dollars to spend, in place of `size`.
        - `client_id` makes a retry of your own safe. By default the client makes one.

        Raises `RequestError` if the order is refused, with the cause as `code`.
        """
        [order] = await self.place([Bid(outcome, price, size, amount=amount, **options)])
        return order

    async def sell(
        self, outcome: OutcomeBook, *, price: Number, size: Number, **options: Unpack[OrderOptions]
    ) -> Order:
        """Like `buy`. Only shares that are held can be sold, and live ones only once their purchase is confirmed."""
        [order] = await self.place([Ask(outcome, price, size, **options)])
        return order

    async def place(self, orders: Iterable[NewOrder]) -> list[Order]:
        """Place up to 40 orders, in any markets. They pass the checks together, or `RequestError` refuses them all.

            await account.place([Bid(book["Yes"], "0.44", 20), Bid(book["No"], "0.54", 20)])

        Each order then meets the book by itself, so one can fill and another be rejected.
        """
        return await self._place([order.terms(order.client_id or "") for order in orders])

    async def quote(self, book: MarketBook, orders: Iterable[NewOrder]) -> Quoted:
        """Make the account's resting orders in a market equal the list. Call it as often as you like.

            await account.quote(book, [Bid(each, each.best_bid.price, 20) for each in book.outcomes])

        Orders with the right price and no more than the size keep their place in the queue, the others are cancelled,
        and what is missing is placed in one batch. Nothing is sent if nothing differs. An order that is being cancelled
        can still fill, so its replacement is placed later, once it has ended and only if it has not filled meanwhile.

        A refusal by a limit, a halt or the state of the book is logged and returned, and the next call tries again. A
        mistake in the list, such as a price off the tick, raises `RequestError` or `ValueError`.
        """
        _require_book("quote", book)
        listed, quoter = list(orders), self._quoters.get(book.market)
        if quoter and quoter.is_resting(listed):
            return NOTHING_SENT
        self._require_session()
        wanted = [order.terms("") for order in _checked_quote(book, listed)]
        if quoter is None:
            self._quoters = {market: each for market, each in self._quoters.items() if not each.is_idle}
            requests = Requests(self._place, self._cancel_orders)
            quoter = MarketQuoter(book.market, book.slug, self._link, requests, self._timeline.now)
            self._quoters[book.market] = quoter
        return await quoter.quote(listed, wanted, book.min_order_size or LOT)

    async def close(self, outcome: OutcomeBook, price: Number | None = None) -> Order | None:
        """Sell the whole position in an outcome, however small, to the bids at `price` or better.

        `price` is by default 5 cents under the best bid. The account's resting orders in the outcome are cancelled
        first. Returns the FAK order, whose `filled` will say how much was sold, or None if there is nothing to sell.
        """
        if not isinstance(outcome, OutcomeBook):
            raise TypeError(f'close takes an outcome, such as book["Yes"], and not {outcome!r:.80}')
        self._withdraw_quotes(outcome.market.market)
        if resting := [order for order in self.open_orders(outcome) if order.time_in_force in RESTING]:
            await self._cancel_orders(resting)

        def is_free() -> bool:
            can_fill = (*self._state.orders.values(), *self._state.may_fill.values())
            return not any(order.token == outcome.token for order in can_fill)

        await self._link.wait_until(is_free, CANCEL_SECS)
        if (size := round_down(self.position(outcome) - self._merging(outcome.market), LOT)) <= 0:
            return None
        if price is None:
            price = _worst_price(outcome)
        return await self.sell(outcome, price=price, size=size, time_in_force="FAK")

    async def merge(
        self, book: MarketBook, size: Number | None = None, *, client_id: str | None = None
    ) -> Conversion | None:
        """Turn pairs of both outcomes back into $1 each: `size` of them, or all that are free.

        Returns once the merge is stored, or None if it was for all and no pair is free. The cash comes a few seconds
        later, when the `Conversion` appears in the events as `confirmed`. Raises `RequestError` if it is refused.
        """
        _require_book("merge", book)
        try:
            return await self._convert(accounts.MERGE, book, size, client_id)
        except RequestError as refusal:
            if size is None and refusal.code == "not_enough_shares":
                return None
            raise

    async def split(self, book: MarketBook, amount: Number, *, client_id: str | None = None) -> Conversion:
        """Turn `amount` dollars into that many shares of each outcome. It returns and raises like `merge`."""
        _require_book("split", book)
        return await self._convert(accounts.SPLIT, book, as_decimal("amount", amount), client_id)

    async def cancel(self, order: Order | str) -> None:
        """Send the cancel of an order, given as itself or by its `client_id`.

        The order stays open, with `cancel_requested`, and can fill until the cancel reaches the book.
        """
        if not isinstance(order, Order | str):
            raise TypeError(f"cancel takes an order or its client_id, and not {order!r:.80}")
        if isinstance(order, Order) and order.account != self.name:
            raise ValueError(f"{order.id} is not an order of {self.name}")
        client_id = order.client_id if isinstance(order, Order) else order
        await self._cancel(CancelOrders(account=self.name, client_id=client_id, session=self._require_session()))

    async def cancel_all(self, market: MarketBook | None = None) -> None:
        """Cancel the account's orders in one market or in all, whichever program placed them."""
        if not isinstance(market, MarketBook | None):
            raise TypeError(f"cancel_all takes a market's book, and not {market!r:.80}")
        name = market.market if market else None
        self._withdraw_quotes(name)
        await self._cancel(CancelOrders(account=self.name, market=name, session=self._require_session()))

    async def report(self, fills: int = 20) -> AccountReport:
        """Cash, profit, limits, positions with their marks, open orders, and up to 200 of the latest fills."""
        request = AccountsRequest(account=self.name, fills=fills)
        found: Accounts = await self._link.ask(accounts.GET_ACCOUNTS, request, Accounts)
        return found.accounts[0]

    async def _place(self, orders: Sequence[OrderTerms]) -> list[Order]:
        session = self._require_session()
        terms = [replace(each, client_id=each.client_id or next(self._ids)) for each in orders]
        if not terms:
            return []
        client_ids = {each.client_id for each in terms}
        self._link.placing |= client_ids
        try:
            placed = await self._send(terms, session)
            for order in placed:
                # An order's message comes before the reply, unless the message was lost.
                is_unannounced = order.client_id in self._link.placing and order.client_id not in self._state.orders
                if order.is_open and is_unannounced:
                    self._state.note_order(order)
                    self._link.read_again()
        except (Unavailable, RequestError) as error:
            orders_may_exist = not isinstance(error, RequestError) or error.code == NOT_READY
            if orders_may_exist:
                self._link.read_again()
            raise
        finally:
            self._link.placing -= client_ids
        return placed

    async def _send(self, terms: list[OrderTerms], session: Session) -> list[Order]:
        send_by_us = self._timeline.now_us() + SEND_WITHIN_US
        if len(terms) == 1:
            request = PlaceOrder(account=self.name, session=session, send_by_us=send_by_us, **asdict(terms[0]))
            return [await self._link.ask(accounts.PLACE, request, Order)]
        batch = PlaceBatch(account=self.name, orders=terms, session=session, send_by_us=send_by_us)
        placed: Placed = await self._link.ask(accounts.PLACE_BATCH, batch, Placed)
        return placed.orders

    async def _cancel(self, request: CancelOrders) -> None:
        await self._link.ask(accounts.CANCEL, request, Cancelling)

    async def _cancel_orders(self, orders: Sequence[Order]) -> None:
        client_ids = [order.client_id for order in orders]
        await self._cancel(CancelOrders(account=self.name, client_ids=client_ids, session=self._require_session()))

    async def _convert(self, subject: str, book: MarketBook, size: Number | None, client_id: str | None) -> Conversion:
        self._require_session()
        request = Convert(
            account=self.name,
            client_id=client_id or next(self._ids),
            market=book.market,
            size=None if size is None else as_decimal("size", size),
            source=book.source or None,
            send_by_us=self._timeline.now_us() + CONVERT_WITHIN_US,
        )
        conversion: Conversion = await self._link.ask(subject, request, Conversion)
        return conversion

    def _merging(self, book: MarketBook) -> Decimal:
        conversions = self._state.conversions.values()
        return total(each.size for each in conversions if each.kind == "merge" and each.market == book.market)

    def _withdraw_quotes(self, market: str | None) -> None:
        for name, quoter in self._quoters.items():
            if market in (None, name):
                quoter.withdraw()

    def _note_fill(self, fill: Fill) -> None:
        if quoter := self._quoters.get(fill.market):
            quoter.note_fill(fill)

    def _require_session(self) -> Session:
        """An account that only reads has none."""
        if self._link.session is None:
            raise RequestError("read_only", f"{self.name} was opened with read_only=True")
        return self._link.session


def _require_book(call: str, book: object) -> None:
    if not isinstance(book, MarketBook):
        raise TypeError(f"{call} takes a market's book, and not {book!r:.80}")


def _checked_quote(book: MarketBook, orders: list[NewOrder]) -> list[NewOrder]:
    if len(orders) > MAX_BATCH:
        raise ValueError(f"a quote may have {MAX_BATCH} orders, and this has {len(orders)}")
    for order in orders:
        if not isinstance(order, NewOrder):
            raise TypeError(f"a quote is a list of Bid and Ask, and this has {order!r:.80}")
        if order.outcome.market.market != book.market:
            raise ValueError(f"a quote for {book.slug} has an order in {order.outcome.market.slug}")
        if order.time_in_force not in RESTING or order.size is None or order.client_id:
            raise ValueError("each order of a quote is GTC or GTD, with a size and without a client_id")
        size, price = as_decimal("size", order.size), as_decimal("price", order.price)
        if not (size.is_finite() and price.is_finite() and 0 <= size <= 10**9):
            raise ValueError(f"a quote cannot have {size} shares at {price}")
    return orders


def _worst_price(outcome: OutcomeBook) -> Decimal:
    best, tick = outcome.best_bid, outcome.market.tick_size or LOT
    if best is None:
        raise RequestError("no_liquidity", f"nobody bids for {outcome.name} in {outcome.market.slug}")
    return max(tick, round_down(best.price - CLOSE_SLIPPAGE, tick))
