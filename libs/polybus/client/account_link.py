"""An account's connection to the trader: its messages, its heartbeat, and its recovery after a gap."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from msgspec.structs import replace

from polybus.client.account_replica import AccountReplica, Booking, News, announced_in
from polybus.client.requests import FAILURES, ask, ask_once, typed_handler
from polybus.client.streams import BufferedStream, Streams
from polybus.client.timeline import ClientTimeline
from polybus.wire import accounts
from polybus.wire.accounts import (
    AccountReport,
    Accounts,
    AccountsRequest,
    AccountUpdate,
    Cancelling,
    CancelOrders,
    Fill,
    OpenAccount,
    Session,
)
from polybus.wire.history import GET_HISTORY, HistoryPage, HistoryRequest, Row

HEARTBEAT_SECS = 1.25

log = logging.getLogger("polybus.client")


class AccountLink:
    """Keeps `state` equal to the account on the trader, and tells the trader that the bot is alive."""

    def __init__(
        self,
        timeline: ClientTimeline,
        name: str,
        session: Session | None,
        timeout: float,
        all_streams: Callable[[], Iterable[BufferedStream[Any]]],
    ) -> None:
        """Without a `session`, it only reads. `all_streams` are the program's, with or without this account."""
        self.name, self.session = name, session
        self.streams = Streams[object]()
        self._missed = asyncio.Event()
        self.state = AccountReplica(self._tell, self._missed.set)
        self.on_fill: Callable[[Fill], None] = lambda fill: None
        self.placing: set[str] = set()
        """Orders whose request is under way, and of which no message has come."""
        self._timeline, self._timeout, self._all_streams = timeline, timeout, all_streams
        self._asked_at = timeline.now()
        self._tasks: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()
        self.state.on_change = self._changed.set

    @property
    def _cancel_after_secs(self) -> float | None:
        return self.session.cancel_after_secs if self.session else None

    async def open(self, opening: OpenAccount) -> AccountReport:
        subject, receive = accounts.account_subject(self.name), typed_handler(AccountUpdate, self._take)
        self._subscription = self._timeline.subscribe(subject, receive, lambda reason: self._missed.set())
        try:
            report: AccountReport
            if self.session:
                report = await self.ask(accounts.OPEN_ACCOUNT, opening, AccountReport)
            else:
                report = await self._report(0)
        except BaseException:
            self._timeline.unsubscribe(self._subscription)
            raise
        self.state.adopt(report)
        self._tasks = [asyncio.create_task(self._keep_alive(opening)), asyncio.create_task(self._keep_up())]
        return report

    async def close(self) -> None:
        """Cancel the orders that it placed, unless it was opened to keep them."""
        tasks, self._tasks = self._tasks, []
        if not tasks:
            return
        for task in tasks:
            task.cancel()
        self._timeline.unsubscribe(self._subscription)
        may_have_orders = self.state.orders or self.placing
        if may_have_orders and self._cancel_after_secs is not None:
            request = CancelOrders(account=self.name, session=self.session, only_session=True)
            with contextlib.suppress(*FAILURES):  # the trader does so itself before long
                await ask_once(self._timeline, accounts.CANCEL, request, Cancelling, 1)

    async def ask(self, subject: str, body: object, reply: Any) -> Any:
        """A request of the program's own, which shows that it does not hang."""
        self._asked_at = self._timeline.now()
        try:
            return await ask(self._timeline, subject, body, reply, self._timeout)
        finally:
            self._asked_at = self._timeline.now()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        """Run it until the link closes."""
        self._tasks = [*(task for task in self._tasks if not task.done()), asyncio.create_task(work)]

    async def wait_until(self, done: Callable[[], bool], secs: float) -> bool:
        """For something that the trader's messages bring about. Returns whether it has."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(secs):
                while not done():
                    self._changed.clear()
                    await self._changed.wait()
        return done()

    def read_again(self) -> None:
        """Read the whole account from the trader, because a message may have been lost."""
        self.state.hold()
        self._missed.set()

    def _tell(self, news: News) -> None:
        if isinstance(news, Fill):
            self.on_fill(news)
        self.streams.put(news)

    def _take(self, update: AccountUpdate) -> None:
        comes_next = not self.state.is_behind and update.seq == self.state.seq + 1
        if update.order and comes_next:
            self.placing.discard(update.order.client_id)
        self.state.take(update)

    async def _keep_alive(self, opening: OpenAccount) -> None:
        """Each repeat of the opening is a heartbeat, and its reply shows whether a message was lost."""
        limit = self._cancel_after_secs
        secs = min(HEARTBEAT_SECS, limit / 4) if limit else HEARTBEAT_SECS
        was_stalled = False
        while True:
            await self._timeline.next_tick(lambda: secs, lambda: bool(self.state.orders) and self._is_stalled())
            is_stalled = self._is_stalled()
            if is_stalled and not was_stalled and self.state.orders:
                log.warning("no event has been read for %g s, so the orders of %s are cancelled", limit, self.name)
            was_stalled, before = is_stalled, self.state.seq
            try:
                if self.session:
                    heartbeat = replace(opening, heartbeat=True, stalled=is_stalled)
                    report = await ask_once(self._timeline, accounts.OPEN_ACCOUNT, heartbeat, AccountReport, secs)
                else:
                    report = await self._report(0)
            except FAILURES as error:
                log.debug("the trader does not answer for %s: %s", self.name, error)
                continue
            if self.state.is_behind or not before <= report.seq <= self.state.seq:
                self._missed.set()
            else:
                self.state.note(report)

    def _is_stalled(self) -> bool:
        """Whether the program has neither made a request nor read an event for `cancel_after_secs`."""
        if (limit := self._cancel_after_secs) is None:
            return False
        return self._timeline.now() - self._asked_at >= limit and self._idle_secs() >= limit

    def _idle_secs(self) -> float:
        """Since the program last read a stream or made a request. It is 0 for one that has no stream to read."""
        with_account = [stream for stream in self.streams if stream.is_being_read]
        streams = with_account or [stream for stream in self._all_streams() if stream.is_being_read]
        if not streams or any(stream.is_awaited for stream in streams):
            return 0
        return self._timeline.now() - max(self._asked_at, *(stream.read_at or 0 for stream in streams))

    async def _keep_up(self) -> None:
        while True:
            await self._missed.wait()
            self._missed.clear()
            self.state.hold()
            try:
                report = await self._report(200)
            except FAILURES as error:  # the next heartbeat that is answered starts another try
                log.debug("the trader does not answer for %s: %s", self.name, error)
            else:
                self.state.adopt(report, await self._missed_news(report))

    async def _missed_news(self, report: AccountReport) -> list[Booking]:
        if report.seq <= self.state.seq:
            return []
        try:
            rows = []
            for table in ("fills", "payouts", "conversions"):
                rows += await self._rows(HistoryRequest(table=table, account=self.name, after_seq=self.state.seq))
        except FAILURES as error:
            log.warning("cannot read the history of %s, so only its last 200 fills are recovered: %s", self.name, error)
            return list(reversed(report.fills))
        # The report has the true time of a fill that was taken back.
        latest = {fill.seq: fill for fill in report.fills}
        recovered = {each.seq: each for each in announced_in(rows)} | latest
        return [recovered[seq] for seq in sorted(recovered)]

    async def _report(self, fills: int) -> AccountReport:
        request = AccountsRequest(account=self.name, fills=fills)
        found: Accounts = await ask(self._timeline, accounts.GET_ACCOUNTS, request, Accounts, self._timeout)
        return found.accounts[0]

    async def _rows(self, request: HistoryRequest) -> list[Row]:
        rows: list[Row] = []
        while True:
            page: HistoryPage = await ask(self._timeline, GET_HISTORY, request, HistoryPage, self._timeout)
            rows += page.rows
            if page.next_cursor is None:
                return rows
            request = replace(request, cursor=page.next_cursor)
