"""The routes that the official SDK calls to trade: authentication, orders, reads and their faults."""

import base64
import hmac
from collections.abc import Mapping
from decimal import Decimal
from functools import partial
from typing import Any, Literal, NamedTuple

import msgspec

from polybus.sim import http
from polybus.sim.balances import MILLION
from polybus.sim.book import ONE, PRICE_TEXT, size_text
from polybus.sim.catalogue import CRYPTO, SimCatalogue, SimMarket, digest
from polybus.sim.faults import Faults, Kind
from polybus.sim.http import Reply
from polybus.sim.matching import MatchingEngine
from polybus.sim.orders import OrderEngine
from polybus.sim.requests import MALFORMED, Request, Respond, refusal_reply, route_with_faults
from polybus.sim.timeline import Timeline
from polybus.sim.wallets import Json, OrderRefused, SimWallet, UserOrder

MAX_SKEW_SECS = 30
MAX_BATCH = 15
MAX_CANCELS = 1000
PAGE = 100
LAST_PAGE = "LTE="
DEPOSIT_WALLET = 3
_UNTRACKED = (
    *("avg_price", "entry_cost_usdc", "entry_fees_usdc", "total_cost_usdc"),
    *("realized_pnl", "unrealized_pnl", "total_pnl", "percent_pnl", "percent_realized_pnl"),
)
"""Fields of a position that the SDK requires, and the simulator does not keep."""


class ApiKey(NamedTuple):
    key: str
    secret: str
    passphrase: str
    signer: str
    wallet: SimWallet


class _Posted(msgspec.Struct, rename="camel"):
    order: dict[str, Any]
    owner: str
    order_type: Literal["GTC", "GTD", "FOK", "FAK"]
    post_only: bool = False


class TradingApi:
    """Every key's owner has a deployed and funded Deposit Wallet, and can trade with no other kind."""

    def __init__(
        self, timeline: Timeline, catalogue: SimCatalogue, engine: MatchingEngine, orders: OrderEngine, faults: Faults
    ) -> None:
        self._timeline, self._catalogue, self._engine = timeline, catalogue, engine
        self._orders, self._faults = orders, faults
        self._keys: dict[str, ApiKey] = {}

    def handle(self, request: Request, respond: Respond) -> None:
        """`respond` is called once, now or later."""
        route_with_faults(self._timeline, self._faults, _fault_kind(request), self._route, request, respond)

    def login(self, text: str) -> str | None:
        """The API key that the first message on the user channel proves, if any."""
        try:
            auth = msgspec.json.decode(text)["auth"]
            key = self._keys[auth["apiKey"]]
            return key.key if (auth["secret"], auth["passphrase"]) == (key.secret, key.passphrase) else None
        except (msgspec.DecodeError, LookupError, TypeError, RecursionError):
            return None

    def _route(self, request: Request, respond: Respond) -> None:
        try:
            if (answer := self._public(request)) is not None:
                return respond(http.ok(answer))
            key = self._authenticate(request)
            if request.method == "POST" and request.path in ("/order", "/orders"):
                return self._post(key, request, respond)
            if (request.method, request.path) == ("GET", "/balance-allowance/update"):
                self._orders.refresh_balance(key.wallet, _token(request.query))
                return respond(Reply(200, b""))
            return respond(http.ok(self._private(key, request)))
        except OrderRefused as refusal:
            return respond(refusal_reply(refusal))
        except MALFORMED:
            return respond(http.error(400, "Invalid payload"))

    def _public(self, request: Request) -> object:
        match request.method, request.path.split("/")[1:]:
            case "GET", ["time"]:
                return self._timeline.timestamp // 1000
            case "GET", ["api", "geoblock"]:
                blocked = bool(self._faults.covering("geoblock"))
                return {"blocked": blocked, "ip": "127.0.0.1", "country": "US" if blocked else "ZZ", "region": ""}
            case "GET", ["relayer", "deployed"]:
                known = request.query["address"].lower() in self._orders.wallets
                return {"deployed": known and not self._faults.covering("no_wallet")}
            case "GET", ["data-api", *_, "positions"]:
                return self._positions(request.query)
            case "GET", ["markets-by-token", token]:
                return {"condition_id": self._market(token).id}
            case "GET", ["clob-markets", name]:
                return self._market_info(self._market(name))
            case ("POST", ["auth", "api-key"]) | ("GET", ["auth", "derive-api-key"]):
                key = self._issue(request)
                return {"apiKey": key.key, "secret": key.secret, "passphrase": key.passphrase}
        return None

    def _private(self, key: ApiKey, request: Request) -> object:
        orders, wallet, query = self._orders, key.wallet, request.query
        match request.method, request.path:
            case "GET", "/auth/api-keys":
                return {"apiKeys": [each.key for each in self._keys.values() if each.signer == key.signer]}
            case "GET", "/auth/ban-status/closed-only":
                return {"closed_only": False}
            case "GET", "/data/orders":
                return _page(orders.order_rows(key.key), query)
            case "GET", path if path.startswith("/data/order/"):
                return orders.order_row(key.key, path.removeprefix("/data/order/"))
            case "GET", "/data/trades":
                return _page(orders.trade_rows(wallet, int(query.get("after", 0))), query)
            case "GET", "/balance-allowance":
                return orders.balance(wallet, _token(query))
            case "POST", "/v1/heartbeats":
                return {"heartbeat_id": orders.heartbeat(key.key, msgspec.json.decode(request.body)["heartbeat_id"])}
            case "DELETE", "/order":
                return orders.cancel(wallet, [msgspec.json.decode(request.body, type=dict[str, str])["orderID"]])
            case "DELETE", "/orders":
                if len(ids := msgspec.json.decode(request.body, type=list[str])) > MAX_CANCELS:
                    raise OrderRefused(400, "Too many orders in payload")
                return orders.cancel(wallet, ids)
            case "DELETE", "/cancel-all":
                return orders.cancel(wallet, [order.id for order in orders.resting(key.key)])
        raise OrderRefused(404, "not found")

    # Authentication

    def _issue(self, request: Request) -> ApiKey:
        from polybus.sim import signatures

        address, timestamp, nonce, signature = self._headers(request, "ADDRESS", "TIMESTAMP", "NONCE", "SIGNATURE")
        if signatures.auth_signer(address, timestamp, int(nonce), signature) != address:
            raise OrderRefused(401, "Invalid L1 Request headers")
        name, secret, passphrase = (digest(address, int(nonce), part) for part in range(3))
        if (name[:32] in self._keys) == (request.method == "POST"):
            raise OrderRefused(
                400, "Could not create api key" if request.method == "POST" else "Could not derive api key!"
            )
        wallet = self._orders.wallet(signatures.deposit_wallet(address))
        key = ApiKey(name[:32], base64.urlsafe_b64encode(bytes.fromhex(secret)).decode(), passphrase, address, wallet)
        return self._keys.setdefault(key.key, key)

    def _authenticate(self, request: Request) -> ApiKey:
        name, address, phrase, timestamp, signature = self._headers(
            request, "API_KEY", "ADDRESS", "PASSPHRASE", "TIMESTAMP", "SIGNATURE"
        )
        if key := self._keys.get(name):
            message = f"{timestamp}{request.method}{request.path}".encode() + request.body
            expected = base64.urlsafe_b64encode(hmac.digest(base64.urlsafe_b64decode(key.secret), message, "sha256"))
            if (address, phrase, signature) == (key.signer, key.passphrase, expected.decode()):
                return key
        raise OrderRefused(401, "Unauthorized/Invalid api key")

    def _headers(self, request: Request, *names: str) -> list[str]:
        values = [request.headers.get(f"POLY_{name}", "") for name in names]
        if (
            not all(values)
            or abs(int(request.headers["POLY_TIMESTAMP"]) - self._timeline.timestamp / 1000) > MAX_SKEW_SECS
        ):
            raise OrderRefused(401, "Unauthorized/Invalid api key")
        return values

    # Orders

    def _post(self, key: ApiKey, request: Request, respond: Respond) -> None:
        if request.path == "/order":
            order = self._order(key, msgspec.json.decode(request.body, type=_Posted), request)
            self._orders.place(
                order, lambda got: respond(refusal_reply(got) if isinstance(got, OrderRefused) else http.ok(got))
            )
            return
        batch = msgspec.json.decode(request.body, type=list[_Posted])
        if not 0 < len(batch) <= MAX_BATCH:
            raise OrderRefused(400, f"a batch holds 1 to {MAX_BATCH} orders")
        results: dict[int, Json] = {}

        def collect(index: int, result: Json | OrderRefused) -> None:
            blank = dict.fromkeys(("orderID", "status", "makingAmount", "takingAmount"), "")
            results[index] = (
                {"success": True, "errorMsg": str(result), **blank} if isinstance(result, OrderRefused) else result
            )
            if len(results) == len(batch):
                respond(http.ok([results[each] for each in sorted(results)]))

        for index, order in enumerate([self._order(key, posted, request) for posted in batch]):
            self._orders.place(order, partial(collect, index))

    def _order(self, key: ApiKey, posted: _Posted, request: Request) -> UserOrder:
        from polybus.sim import signatures

        fields, wallet = posted.order, key.wallet
        market = self._market(fields["tokenId"])
        if posted.owner != key.key:
            raise OrderRefused(400, "the order owner has to be the owner of the API KEY")
        if (fields["signatureType"], fields["maker"], fields["signer"]) != (DEPOSIT_WALLET, *[wallet.address] * 2):
            raise OrderRefused(400, "maker address not allowed, please use the deposit wallet flow")
        name, signer = signatures.order_signer(fields, neg_risk=market.neg_risk)
        if signer != key.signer:
            raise OrderRefused(400, "invalid signature")
        given, taken = (Decimal(int(fields[each])) / MILLION for each in ("makerAmount", "takerAmount"))
        buying, at_once = fields["side"] == "BUY", posted.order_type in ("FOK", "FAK")
        money, shares = (given, taken) if buying else (taken, given)
        if min(money, shares) <= 0 or (money if buying and at_once else shares) * 100 % 1:
            raise OrderRefused(400, "invalid amounts")
        if posted.post_only and at_once:
            raise OrderRefused(400, "invalid post-only order: only GTC and GTD order types are supported")
        return UserOrder(
            id=name,
            key=key.key,
            wallet=wallet,
            market=market,
            outcome=market.tokens.index(fields["tokenId"]),
            side="BUY" if buying else "SELL",
            price=round(money / shares * ONE),
            size=shares,
            amount=money if buying and at_once else None,
            kind=posted.order_type,
            post_only=posted.post_only,
            expiration=int(fields["expiration"]),
            received_ms=request.received_ms,
        )

    # Markets and positions

    def _market(self, name: str) -> SimMarket:
        if market := self._catalogue.find(name):
            return market
        raise OrderRefused(404, "market not found")

    def _market_info(self, market: SimMarket) -> Json:
        if (book := self._engine.book(market)) is None:
            raise OrderRefused(404, "market not found")
        return {
            "t": [{"t": token, "o": name} for token, name in zip(market.tokens, market.outcomes, strict=True)],
            "mts": PRICE_TEXT[book.tick],
            "nr": market.neg_risk,
            "fd": {"r": market.tag.fee_rate or 0, "e": 1},
            "itode": market.tag is CRYPTO,
        }

    def _positions(self, query: Mapping[str, str]) -> Json:
        """Those that are ready to redeem."""
        wallet, rows = self._orders.wallets.get(query["user"].lower()), []
        for token, size in wallet.shares.items() if wallet else ():
            market = self._catalogue.find(token)
            if size and market and market.winner is not None:
                rows.append(_position(query["user"], market, market.tokens.index(token), size))
        return {"data": rows, "pagination": {"has_more": False, "next_cursor": None}}


def _position(wallet: str, market: SimMarket, outcome: int, size: Decimal) -> Json:
    price = int(market.winner == outcome)
    return {
        "proxy_wallet": wallet,
        "condition_id": market.id,
        "token_id": market.tokens[outcome],
        "slug": market.slug,
        "outcome": market.outcomes[outcome],
        "current_size": size_text(size),
        "current_price": str(price),
        "current_value": size_text(size * price),
        "total_size": size_text(size),
        **dict.fromkeys(_UNTRACKED, "0"),
        **dict.fromkeys(("mergeable", "archived", "verified"), False),
        "negative_risk": market.neg_risk,
        "status": "REDEEMABLE",
        "redeemable": True,
    }


def _fault_kind(request: Request) -> Kind | None:
    if request.path == "/v1/heartbeats":
        return "heartbeat_error"
    if request.method == "DELETE":
        return "cancel_error"
    if request.path in ("/order", "/orders"):
        return "order_error"
    return "read_error" if request.path.startswith(("/data/", "/balance-allowance", "/markets-by-token/")) else None


def _token(query: Mapping[str, str]) -> str | None:
    """The token whose balance is meant, or None for the cash."""
    return None if query["asset_type"] == "COLLATERAL" else query["token_id"]


def _page(rows: list[Json], query: Mapping[str, str]) -> Json:
    rows = [row for row in rows if all(row[name] == query[name] for name in {"id", "market", "asset_id"} & {*query})]
    start = int(base64.b64decode(query.get("next_cursor", "MA==")))
    cursor = base64.b64encode(str(start + PAGE).encode()).decode() if start + PAGE < len(rows) else LAST_PAGE
    return {"data": rows[start : start + PAGE], "next_cursor": cursor}
