"""The connection to a cluster: looking markets up, following them, and opening feeds."""

import asyncio
import contextlib
import logging
import os
import secrets
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from functools import partial
from typing import Any, Literal, Self, TypeVar

import msgspec

from polybus.client.account import Account
from polybus.client.account_link import AccountLink
from polybus.client.feed import Feed, Scope, own_name
from polybus.client.following import FollowBatch, name_of
from polybus.client.orders import Number, as_decimal
from polybus.client.replica import HEARTBEAT_SECS
from polybus.client.requests import FAILURES, ask, ask_once, search, typed_handler
from polybus.client.streams import MAX_QUEUED, BufferedStream, Messages, Streams
from polybus.client.timeline import ClientTimeline
from polybus.client.views import Gap
from polybus.runtime.bus.connection import Unavailable
from polybus.wire import subjects
from polybus.wire.accounts import OpenAccount, Session
from polybus.wire.catalogue import (
    EventReply,
    Following,
    FollowRequest,
    Found,
    MarketRequest,
    MarketRow,
    SearchRequest,
    SeriesReply,
    State,
    Unfollowed,
    UnfollowRequest,
)
from polybus.wire.errors import RequestError
from polybus.wire.health import ClusterStatus
from polybus.wire.market import Market
from polybus.wire.replay import ReplayEnd

DEFAULT_URL = "nats://127.0.0.1:4222"
TTL_SECS = 60.0

T = TypeVar("T")
Names = str | Sequence[str]

log = logging.getLogger("polybus.client")


def _names(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _targets(markets: Sequence[str], event: Names, series: Names) -> list[dict[str, Any]]:
    """Each name as the one field of a request, such as `{"series": "btc-updown-5m"}`."""
    given = {"market": markets, "event": _names(event), "series": _names(series)}
    return [{kind: name} for kind, names in given.items() for name in dict.fromkeys(names)]


class Client:
    """A connection to a cluster, made by `connect`. Use it with `async with`, or await it and `close` it later.

    A request raises `RequestError` if the cluster refuses it, with the cause as `code`. It raises `Unavailable` if NATS
    cannot be used or nothing answers in time, and `PermissionError` if NATS forbids it.
    """

    def __init__(self, bus: ClientTimeline, heartbeat_secs: float, timeout: float) -> None:
        self._bus, self._heartbeat_secs, self._timeout = bus, heartbeat_secs, timeout
        self._connection: asyncio.Task[None] | None = None
        self._feeds: dict[Feed, None] = {}
        self._links: list[AccountLink] = []
        self.on_account: Callable[[Account], None] = lambda account: None
        self._streams = Streams[Any]()
        bus.streams = self._all_streams
        bus.joined = lambda: all(feed.joined for feed in self._feeds)

    @property
    def now_us(self) -> int:
        """The time of day. In a replay or a backtest, the recorded time of the item in hand."""
        return self._bus.now_us()

    @property
    def replay_end(self) -> ReplayEnd | None:
        """Set when the streams have ended because a replay did. It says whether the replay was complete."""
        return self._bus.replay_end

    async def sleep(self, secs: float) -> None:
        """Wait on the clock of `now_us`."""
        await self._bus.sleep(secs)

    async def account(
        self, name: str, *, cash: Number | None = None, cancel_after_secs: float | None = 5.0, read_only: bool = False
    ) -> Account:
        """Open an account on the trader, which makes it if it is new.

        `cash` is its budget, on paper and live. For an account that exists, another value than before moves its cash by
        the difference, and is logged. A budget in the configuration caps it.

        The orders that this client places are cancelled when it closes. They are also cancelled after
        `cancel_after_secs` in which the trader has not heard from the program, or in which the program has left its
        events unread and made no request. With None they stay.

        With `read_only`, the account must exist, and nothing about it is changed. That needs no right to trade.
        """
        session = Session(id=secrets.token_hex(8), cancel_after_secs=cancel_after_secs)
        opening = OpenAccount(account=name, cash=None if cash is None else as_decimal("cash", cash), session=session)
        # Only decoding checks a struct's constraints, and the name must be valid before it goes into a subject.
        msgspec.convert(msgspec.to_builtins(opening), OpenAccount)
        if read_only and cash is not None:
            raise ValueError("cash cannot be given with read_only")
        link = AccountLink(self._bus, name, None if read_only else session, self._timeout, self._all_streams)
        report = await link.open(opening)
        if report.note:
            log.warning("%s: %s", name, report.note)
        self._links.append(link)
        account = Account(self._bus, link, lambda token: any(feed.has_token(token) for feed in self._feeds))
        self.on_account(account)
        return account

    async def follow(
        self,
        *markets: str,
        event: Names = (),
        series: Names = (),
        owner: str | None = None,
        ttl_secs: float = TTL_SECS,
        missing: Literal["raise", "skip"] = "raise",
        books: bool = True,
    ) -> Feed:
        """Have the cluster carry these markets, and open a feed of them.

            feed = await client.follow("btc-updown-5m", event="fed-decision-in-march")

        A name is a slug, URL, condition id or token, or an event's or a series' name. The feed also gets the markets
        that are added to an event or a series later.

        The follows are renewed while the feed is open, withdrawn when it closes, and lapse `ttl_secs` after this
        program dies. Each feed is their `owner` unless you name one.

        A refused name raises `RequestError`, and the other names are withdrawn. With `missing="skip"`, names that are
        unknown or have ended go to `feed.refused` instead, unless no other is left.

        Pass `books=False` if you read only tops or trades. The feed then receives no full-depth book until it is asked
        for one.
        """
        if missing not in ("raise", "skip"):
            raise ValueError(f'missing must be "raise" or "skip", not {missing!r}')
        owner = owner or f"client-{secrets.token_hex(6)}"
        if not (targets := _targets(markets, event, series)):
            raise ValueError("name a market, an event or a series; `subscribe()` gives whatever the cluster carries")
        scope, batch = Scope(), FollowBatch()
        try:
            await batch.send(
                [FollowRequest(owner=owner, ttl_secs=ttl_secs, **target) for target in targets],
                lambda request: self.request(subjects.FOLLOW, request, Following),
                skip=missing == "skip",
            )
        except Exception:
            await self._unfollow([request for request, _ in batch.followed])
            raise
        if not (requests := [request for request, _ in batch.followed]):
            raise next(iter(batch.missing.values()))
        for request, reply in batch.followed:
            # A child event's markets can be in their parent's group, which has others too.
            group = subjects.group_name(reply.name) if reply.kind == "event" else reply.group
            scope.add(None if reply.kind == "market" else group, reply.markets)
            scope.names[name_of(request)] = reply.name
        feed = self._open(scope, books)
        feed.refused = batch.missing
        feed.spawn(self._renew(requests, ttl_secs))
        feed.on_close.append(partial(self._unfollow, requests))
        return feed

    async def subscribe(self, *markets: str, event: Names = (), series: Names = (), books: bool = True) -> Feed:
        """Open a feed without changing what the cluster carries. It takes the names that `follow` does.

        With no name, the feed has everything that is carried. It then assumes `books=False` if you first ask it for
        tops or trades. An unknown name raises `RequestError`.
        """
        scope = Scope()
        targets = _targets(markets, event, series)
        for target in targets:
            found = await self._find(MarketRequest(**target))
            if isinstance(found, EventReply):
                windows = any(record.series for record in found.markets)  # their group is the whole series
                scope.add(None if windows else found.group, found.markets)
            elif isinstance(found, SeriesReply):
                scope.add(found.group, filter(None, (found.current, found.next)))
            else:
                scope.add(None, [found])
            [name] = target.values()
            scope.names[name] = own_name(found)
        if not targets:
            scope.add("*", ())
            # The list only saves time: every market announces itself within a heartbeat.
            with contextlib.suppress(Unavailable, RequestError):
                rows = search(self._bus, SearchRequest(state="subscribed"), timeout=0)
                scope.add("*", [row.record async for row in rows])
        return self._open(scope, books)

    async def find(self, name: str) -> Market | EventReply | SeriesReply:
        """The market, event or series that has this name. Raises `RequestError` if there is none."""
        return await self._find(MarketRequest(market=name))

    async def markets(self, query: str = "", *, state: State | None = None) -> AsyncIterator[MarketRow]:
        """Search the catalogue. Subscribed markets come first.

        async for row in client.markets("fed", state="subscribed"):
            print(row.record.slug)
        """
        await self._bus.await_markets()
        async for row in search(self._bus, SearchRequest(query=query, state=state), self._timeout):
            yield row

    async def status(self) -> ClusterStatus:
        """The cluster's members, shards and health, as `polybus status` shows them."""
        return await self.request(subjects.GET_STATUS, None, ClusterStatus)

    async def request(
        self, subject: str, body: object, reply: type[T], *, timeout: float | None = None, once: bool = False
    ) -> T:
        """Any request. It is repeated while nothing answers or the answer is `not_ready`, for up to `timeout`.

        With `once`, it is sent a single time, and its answer is awaited for as long.
        """
        secs = self._timeout if timeout is None else timeout
        send = ask_once if once else ask
        answer: T = await send(self._bus, subject, body, reply, secs)
        return answer

    def listen(self, subject: str, shape: type[T], *, limit: int = MAX_QUEUED) -> AsyncIterator[T | Gap]:
        """The messages of any subject that fit `shape`, and a `Gap` wherever some may be missing."""
        stream = Messages[T](self._bus, limit)
        kept = weakref.ref(stream)  # a lossless replay would wait for ever for a stream that only we hold

        def put(item: T | Gap) -> None:
            if reader := kept():
                reader.put(item)
            else:
                self._bus.unsubscribe(listener)

        listener = self._bus.subscribe(subject, typed_handler(shape, put), lambda reason: put(Gap(reason)))
        self._streams.add(stream)
        return stream

    async def close(self) -> None:
        """Cancel the orders that this client placed, close its feeds, and disconnect."""
        await asyncio.gather(*(each.close() for each in self._links), *(each.close() for each in list(self._feeds)))
        for stream in self._streams:
            stream.end()
        self._bus.close()
        await self._bus.flush(0.5)
        while self._connection and not self._connection.done():  # a dial can swallow a cancellation
            self._connection.cancel()
            await asyncio.wait([self._connection], timeout=2)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._connection is None:
            first_connection = await self._bus.dial()
            self._connection = asyncio.create_task(self._bus.run(first_connection))
        await self._bus.connected()
        return self

    async def __aexit__(self, *exc: object) -> None:
        await self.close()

    def _all_streams(self) -> list[BufferedStream[Any]]:
        return [*self._streams, *(stream for feed in self._feeds for stream in feed.streams)]

    async def _find(self, request: MarketRequest) -> Found:
        found: Found = await ask(self._bus, subjects.GET_MARKET, request, Found, self._timeout)
        return found

    def _open(self, scope: Scope, books: bool) -> Feed:
        async def forget() -> None:
            self._feeds.pop(feed, None)

        feed = Feed(self._bus, scope, self._heartbeat_secs, books=books)
        self._feeds[feed] = None
        feed.on_close.append(forget)
        return feed

    async def _renew(self, requests: list[FollowRequest], ttl_secs: float) -> None:
        while True:
            await asyncio.sleep(ttl_secs / 4)
            for request in requests:
                try:
                    await self.request(subjects.FOLLOW, request, Following, timeout=ttl_secs / 4 / len(requests))
                except FAILURES as error:
                    log.warning("cannot renew %r: %s", request, error)

    async def _unfollow(self, requests: list[FollowRequest]) -> None:
        """One try is enough: a follow that stays lapses."""
        bodies = [UnfollowRequest(owner=r.owner, market=r.market, event=r.event, series=r.series) for r in requests]
        tries = (ask_once(self._bus, subjects.UNFOLLOW, body, Unfollowed, 0.5) for body in bodies)
        await asyncio.gather(*tries, return_exceptions=True)


def connect(
    servers: Names | None = None, *, heartbeat_secs: float = HEARTBEAT_SECS, timeout: float = 10, **options: Any
) -> Client:
    """Connect to a cluster's NATS: by default `$POLYBUS_NATS_URL`, else `nats://127.0.0.1:4222`.

        async with connect() as client:
            feed = await client.follow("btc-updown-5m")

    `heartbeat_secs` is the cluster's setting of that name. `timeout` bounds each request, retries included. `options`
    go to `nats.connect`: `user`, `password`, `token`, `user_credentials`, `tls` and so on.

    The first connection must succeed, or `Unavailable` is raised. A connection that is lost later is retried for ever.
    """
    servers = servers or os.environ.get("POLYBUS_NATS_URL") or DEFAULT_URL
    is_json = isinstance(servers, str) and servers.startswith("[")  # as the setting may be written
    given = msgspec.json.decode(str(servers), type=list[str]) if is_json else _names(servers)
    urls = [url.strip() for each in given for url in each.split(",")]
    if any(url.startswith(("ws:", "wss:")) for url in urls):
        raise ValueError("use the server's nats:// or tls:// address; its WebSocket listener is for browsers")
    return Client(ClientTimeline({"servers": urls, **options}, heartbeat_secs), heartbeat_secs, timeout)
