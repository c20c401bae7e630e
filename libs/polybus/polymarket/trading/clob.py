"""Requests to the venue's order book, over HTTP. None raises: a failure is a `Failed`."""

import asyncio
import base64
import hmac
import time
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, Final, NamedTuple

import aiohttp
import msgspec

from polybus.exchange.executor import Refusal
from polybus.polymarket.trading.guarded_http import Guard, guarded_session
from polybus.polymarket.trading.messages import Accepted, AccountSnapshot, Failed, Read, VenueOrder
from polybus.polymarket.trading.reading import VenueReader, decode_json
from polybus.polymarket.trading.refusals import failure
from polybus.runtime.log import Log, redact

ORDERS_PER_POST: Final = 15
REQUEST_SECS: Final = 10
HEARTBEAT_SECS: Final = 2.5
LOOK_UPS_AT_ONCE: Final = 10
MAX_PAGES: Final = 2000
_LAST_PAGE: Final = "LTE="

log = Log(__name__)


class Login(NamedTuple):
    signer: str
    api_key: str
    secret: str
    passphrase: str
    signature_type: int


class _Reply(NamedTuple):
    status: int
    body: Any
    """None if it is not JSON."""
    retry_after: float | None


class Clob:
    def __init__(self, api_url: str, login: Login, asset_type: Callable[[str], str], reader: VenueReader) -> None:
        """`asset_type` gives the venue's name for a token's kind."""
        self._url, self._login, self._asset_type, self.reader = api_url, login, asset_type, reader
        self._key, self._heartbeat_id = base64.urlsafe_b64decode(login.secret + "=="), ""
        self._http = guarded_session(api_url)

    async def close(self) -> None:
        await self._http.close()

    async def post(
        self, orders: Mapping[str, object], last_check: Callable[[], Refusal | None]
    ) -> dict[str, Accepted | Failed] | Refusal:
        """Takes and returns them by their hashes. A `Refusal` is that of `last_check`, and then nothing was sent."""
        guard, bodies = Guard(last_check), list(orders.values())
        is_batch = len(bodies) > 1
        reply = await self._call(
            "POST", "/orders" if is_batch else "/order", bodies if is_batch else bodies[0], guard=guard
        )
        if guard.refusal:
            return guard.refusal
        if isinstance(reply, Failed):
            return dict.fromkeys(orders, reply)
        rows = reply if is_batch and isinstance(reply, list) else [reply]
        results = list(map(self.reader.posted, rows))
        by_id = {each.venue_id: each for each in results if isinstance(each, Accepted) and each.venue_id in orders}
        is_in_order = len(results) == len(orders) and all(
            by_id.get(name, result) is result for name, result in zip(orders, results, strict=True)
        )
        if is_in_order:
            return dict(zip(orders, results, strict=True))
        return {name: by_id.get(name, Failed("the venue's reply leaves it out")) for name in orders}

    async def cancel(self, ids: Sequence[str]) -> dict[str, bool] | Failed:
        reply = await self._call("DELETE", "/orders", ids)
        return reply if isinstance(reply, Failed) else self.reader.cancelled(reply)

    async def heartbeat(self) -> Failed | None:
        """The venue answers a stale id with the one that it expects."""
        for _ in range(2):
            reply = await self._send(
                "POST", "/v1/heartbeats", {"heartbeat_id": self._heartbeat_id}, secs=HEARTBEAT_SECS
            )
            if isinstance(reply, Failed):
                return reply
            issued = reply.body.get("heartbeat_id") if isinstance(reply.body, dict) else None
            if not isinstance(issued, str):
                return _failure(reply)
            self._heartbeat_id = issued
            if reply.status == 200:
                return None
        return Failed("the venue refuses the heartbeat id that it has just given")

    async def refresh_balance(self, token: str | None) -> Failed | None:
        """Of the cash, or of a token. The venue caches them. A 404 means that it no longer has this route."""
        reply = await self._send("GET", "/balance-allowance/update", query=self._balance_query(token))
        if isinstance(reply, Failed):
            return reply
        return None if reply.status < 300 or reply.status == 404 else _failure(reply)

    async def balance_allowance(self, token: str | None) -> Any:
        """Freshly read, or else a `Failed`."""
        return await self.refresh_balance(token) or await self._call(
            "GET", "/balance-allowance", query=self._balance_query(token)
        )

    async def is_close_only(self) -> bool:
        reply = await self._call("GET", "/auth/ban-status/closed-only")
        return isinstance(reply, dict) and reply.get("closed_only") is True

    async def rows(self, path: str, query: Mapping[str, str]) -> list[Any] | Failed:
        """Of every page."""
        rows: list[Any] = []
        cursors: dict[str, str] = {}
        for _ in range(MAX_PAGES):
            page = await self._call("GET", path, query={**query, **cursors})
            if isinstance(page, Failed):
                return page
            if isinstance(page, list):
                return rows + page
            if not isinstance(page, dict) or not isinstance(data := page.get("data", False), list | None):
                self.reader.note("page: unreadable", page)
                return Failed(f"a page of {path} cannot be read")
            rows += data or []
            cursor = page.get("next_cursor")
            if not cursor or cursor in (_LAST_PAGE, cursors.get("next_cursor")):
                return rows
            cursors = {"next_cursor": str(cursor)}
        return Failed(f"{path} has more than {MAX_PAGES} pages")

    async def read(self, request: Read) -> AccountSnapshot | Failed:
        orders = [] if request.expected is None else await self._orders(request.expected)
        if isinstance(orders, Failed):
            return orders
        assets: list[str | None] = [] if request.tokens is None else [None, *request.tokens]
        balances = {asset: await self._balance(asset) for asset in assets}
        trades = await self.rows("/data/trades", {"after": str(request.trades_after)})
        if isinstance(trades, Failed):
            return trades
        shares = {token: size for token, size in balances.items() if token and size is not None}
        return AccountSnapshot(orders, balances.get(None), shares, list(map(self.reader.trade, trades)))

    async def _orders(self, expected: Sequence[str]) -> list[VenueOrder] | Failed:
        rows = await self.rows("/data/orders", {})
        if isinstance(rows, Failed):
            return rows
        found = self.reader.listed(rows)
        listed = {order.id for order in found}
        missing = [name for name in expected if name not in listed]
        for start in range(0, len(missing), LOOK_UPS_AT_ONCE):
            names = missing[start : start + LOOK_UPS_AT_ONCE]
            found += filter(None, await asyncio.gather(*map(self._look_up, names)))
        return found

    async def _look_up(self, name: str) -> VenueOrder | None:
        """None if the venue does not have it. If that cannot be told, an order without a status."""
        reply = await self._send("GET", f"/data/order/{name}")
        if isinstance(reply, Failed) or reply.status not in (200, 404):
            return VenueOrder(name, None)
        if reply.status == 404 or not reply.body:
            return None
        order = self.reader.order(reply.body)
        return order if isinstance(order, VenueOrder) else VenueOrder(name, None)

    async def _balance(self, token: str | None) -> Decimal | None:
        reply = await self.balance_allowance(token)
        return None if isinstance(reply, Failed) else self.reader.balance(reply)

    def _balance_query(self, token: str | None) -> dict[str, str]:
        asset = (
            {"asset_type": "COLLATERAL"}
            if token is None
            else {"asset_type": self._asset_type(token), "token_id": token}
        )
        return asset | {"signature_type": str(self._login.signature_type)}

    async def _call(self, method: str, path: str, body: object = None, **options: Any) -> Any:
        """The JSON of a successful reply, or a `Failed`."""
        reply = await self._send(method, path, body, **options)
        if isinstance(reply, _Reply) and 200 <= reply.status < 300:
            return reply.body
        failed = _failure(reply) if isinstance(reply, _Reply) else reply
        if failed.code is None or failed.restriction:
            log.sparingly("a request to the venue failed", path=path, reason=failed.text)
        return failed

    async def _send(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Mapping[str, str] | None = None,
        guard: Guard | None = None,
        secs: float = REQUEST_SECS,
    ) -> _Reply | Failed:
        data = None if body is None else msgspec.json.encode(body)
        try:
            async with self._http.request(
                method,
                self._url + path,
                params=query,
                data=data,
                headers=self._headers(method, path, data or b""),
                allow_redirects=False,  # following one would send an order a second time
                timeout=aiohttp.ClientTimeout(total=secs),
                trace_request_ctx=guard,
            ) as response:
                content = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            return Failed(redact(str(error) or type(error).__name__)[:200])
        try:
            decoded = decode_json(content)
        except (ValueError, RecursionError):
            decoded = None if response.status < 300 else {"error": content[:200].decode(errors="replace")}
        return _Reply(response.status, decoded, _seconds(response.headers.get("Retry-After")))

    def _headers(self, method: str, path: str, body: bytes) -> dict[str, str]:
        login, timestamp = self._login, str(int(time.time()))
        signature = hmac.digest(self._key, f"{timestamp}{method}{path}".encode() + body, "sha256")
        return {
            "POLY_ADDRESS": login.signer,
            "POLY_API_KEY": login.api_key,
            "POLY_PASSPHRASE": login.passphrase,
            "POLY_SIGNATURE": base64.urlsafe_b64encode(signature).decode(),
            "POLY_TIMESTAMP": timestamp,
        }


def _failure(reply: _Reply) -> Failed:
    body = reply.body if isinstance(reply.body, dict) else {"error": reply.body}
    text = (
        body.get("error") or body.get("errorMsg") or body.get("error_msg") or body.get("code") or f"HTTP {reply.status}"
    )
    return failure(
        reply.status, redact(str(text))[:200], reply.retry_after or _seconds(body.get("retry_after_seconds"))
    )


def _seconds(value: Any) -> float | None:
    try:
        secs = float(value)
    except (TypeError, ValueError):
        return None
    return secs if secs > 0 else None
