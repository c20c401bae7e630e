"""Keeps an account's resting orders in one market equal to the latest quote."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from decimal import Decimal
from typing import Final, NamedTuple

from msgspec.structs import replace

from polybus.book.money import ZERO
from polybus.client.account_link import AccountLink
from polybus.client.orders import NewOrder
from polybus.client.quote_plan import Direction, QuotePlan, plan_quote
from polybus.runtime.bus.connection import Unavailable
from polybus.wire.accounts import Fill, Order, OrderTerms
from polybus.wire.errors import NOT_READY, RequestError

RESTING: Final = ("GTC", "GTD")
MISTAKES: Final = ("bad_request", "bad_price", "bad_expiry", "min_size", "unknown_token", "wrong_mode", "read_only")
"""The refusals that the same call would always get."""
RETRY_SECS: Final = 1.0
LOG_SECS: Final = 300
"""Between log lines about one cause of refusals in one market."""
REPLACE_WITHIN_SECS: Final = 5.0
"""A replacement that would have to wait longer for its cancel is left to the next call."""

log = logging.getLogger("polybus.client")


class Quoted(NamedTuple):
    """What one call of `Account.quote` has sent."""

    placed: Sequence[Order] = ()
    cancelled: Sequence[Order] = ()
    refusal: RequestError | None = None
    """Why the missing orders are not placed, such as a limit, a halt or a book that is not live."""


NOTHING_SENT: Final = Quoted()


class Requests(NamedTuple):
    place: Callable[[Sequence[OrderTerms]], Awaitable[list[Order]]]
    cancel: Callable[[Sequence[Order]], Awaitable[None]]


class MarketQuoter:
    def __init__(self, market: str, slug: str, link: AccountLink, requests: Requests, now: Callable[[], float]) -> None:
        self._market, self._slug, self._link, self._requests, self._now = market, slug, link, requests, now
        self._lock = asyncio.Lock()
        self._wanted: Sequence[OrderTerms] = ()
        self._min_size = ZERO
        self._quoted_at = 0.0
        self._filled = defaultdict[Direction, Decimal](Decimal)  # since the latest quote
        self._cancelling: set[str] = set()  # asked for, whether or not a message has said so yet
        self._refusal: RequestError | None = None
        self._refused: tuple[Sequence[OrderTerms], float] = (), 0.0  # what was refused, and when
        self._logged_at: dict[str, float] = {}  # by code
        self._is_replacing = False
        self._resting: tuple[list[NewOrder], int] | None = None  # a quote that needed nothing, at the account's `seq`

    @property
    def is_idle(self) -> bool:
        """Whether it has nothing worth remembering."""
        return not (self._lock.locked() or self._is_replacing) and self._now() > self._quoted_at + REPLACE_WITHIN_SECS

    def is_resting(self, orders: list[NewOrder]) -> bool:
        """Whether this quote was found resting, and nothing has happened to the account since."""
        return self._resting == (orders, self._link.state.seq) and not self._link.state.is_behind

    async def quote(self, orders: list[NewOrder], wanted: Sequence[OrderTerms], min_size: Decimal) -> Quoted:
        """`wanted` has the terms of `orders`."""
        self._wanted, self._min_size = wanted, min_size
        self._quoted_at, self._resting = self._now(), None
        self._filled.clear()
        if self._lock.locked() or not self._plan().is_empty:
            return await self._apply()
        self._resting = orders, self._link.state.seq
        return NOTHING_SENT

    def withdraw(self) -> None:
        """Place no replacement for the latest quote."""
        self._wanted, self._resting = (), None

    def note_fill(self, fill: Fill) -> None:
        if not fill.reversed:
            self._filled[fill.token, fill.side] += fill.size

    def _plan(self) -> QuotePlan:
        state = self._link.state
        in_market = state.orders_in(self._market)
        self._cancelling &= {order.client_id for order in in_market}
        resting = [
            replace(order, cancel_requested=True) if order.client_id in self._cancelling else order
            for order in in_market
            if order.time_in_force in RESTING
        ]
        may_fill = [order for order in state.may_fill.values() if order.market == self._market]
        return plan_quote(self._wanted, resting, may_fill, self._min_size, self._filled)

    async def _apply(self, *, cancels: bool = True) -> Quoted:
        async with self._lock:
            cancelled = self._plan().cancel if cancels else []
            try:
                if cancelled:
                    await self._requests.cancel(cancelled)
                    self._cancelling |= {order.client_id for order in cancelled}
                placed = await self._place(self._plan().place)
            except RequestError as refusal:
                if refusal.code in MISTAKES:
                    raise
                return Quoted((), cancelled, self._note(refusal))
            except Unavailable as error:
                return Quoted((), cancelled, self._note(RequestError(NOT_READY, str(error))))
            if not self._is_replacing and self._plan().waiting:
                self._is_replacing = True
                self._link.start(self._replace())
            return Quoted(placed, cancelled)

    async def _place(self, orders: list[OrderTerms]) -> list[Order]:
        if not orders:
            return []
        if self._link.state.is_behind:
            raise RequestError(NOT_READY, "messages of the account were lost, and it is being read again")
        refused, refused_at = self._refused
        if self._refusal and orders == refused and self._now() < refused_at + RETRY_SECS:
            raise self._refusal.with_traceback(None)
        self._refused = orders, self._now()
        placed = await self._requests.place(orders)
        self._refusal = None
        return placed

    def _note(self, refusal: RequestError) -> RequestError:
        logged_at = self._logged_at.get(refusal.code)
        if logged_at is None or self._now() >= logged_at + LOG_SECS:
            self._logged_at[refusal.code] = self._now()
            log.warning("the quote of %s in %s is refused: %s: %s", self._link.name, self._slug, refusal.code, refusal)
        self._refusal = refusal
        return refusal

    async def _replace(self) -> None:
        """Place what had to wait for a cancel, without holding up the bot."""

        def can_go_on() -> bool:
            plan = self._plan()
            return bool(plan.place) or not plan.waiting

        try:
            while (secs := self._quoted_at + REPLACE_WITHIN_SECS - self._now()) > 0:
                if not await self._link.wait_until(can_go_on, secs):
                    continue
                if self._now() > self._quoted_at + REPLACE_WITHIN_SECS:
                    return
                if (await self._apply(cancels=False)).refusal or not self._plan().waiting:
                    return
        except (RequestError, PermissionError) as error:  # the bot's next call raises it
            log.warning("the quote of %s in %s is refused: %s", self._link.name, self._slug, error)
        finally:
            self._is_replacing = False
