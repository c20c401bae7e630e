"""PolyBolt, the venue's socket for reference prices: its credentials and its frames."""

import itertools
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

import msgspec
from msgspec import Struct

from polybus.book import spell
from polybus.exchange.prices import LoggedIn, Lost, NoCredentials, PriceEvent, PriceKey, Refused, Ticks
from polybus.polymarket.secrets import read_private
from polybus.runtime.config import ConfigError, Settings
from polybus.runtime.log import add_secret
from polybus.wire.prices import BINANCE, CHAINLINK, PYTH, SPOT, TWAP, is_amount
from polybus.wire.subjects import group_name

URL = "wss://ws-live-v2.polymarket.com/ws"
SETTING = "prices.credentials_file"
PYTH_LACKS = ("hypeusd", "zecusd")
CHANNELS = {SPOT: "price.crypto", TWAP: "price.crypto.twap"}
NO_CREDENTIALS = (
    f"{SETTING} is not set. It needs CLOB API credentials, which your Polymarket wallet's key creates,"
    " and for TWAP prices a Chainlink key; see docs/reference/prices.md"
)
NO_CHAINLINK_KEY = (
    f"Chainlink prices need `chainlink_api_key` in {SETTING}."
    " Request one at institutional.polymarket.com/request-chainlink-api-key"
)
_REFUSALS = {
    "auth_invalid": f"the venue refuses the credentials in {SETTING}",
    "auth_unavailable": "the venue cannot check credentials at present",
    "chainlink_key_required": f"the venue has no valid Chainlink key from us. {NO_CHAINLINK_KEY}",
}
_KINDS = {channel: kind for kind, channel in CHANNELS.items()}
_SPELLINGS = {"key": "apikey", "apisecret": "secret", "apipassphrase": "passphrase", "chainlinkkey": "chainlinkapikey"}
_REQUIRED = {"apikey": "api_key", "secret": "secret", "passphrase": "passphrase"}
_SIMULATED = dict.fromkeys([*_REQUIRED, "chainlinkapikey"], "simulated")


def read_credentials(path: Path) -> dict[str, str]:
    """Takes the names as any of the venue's clients print them. No error here quotes the file."""
    form = '{"api_key": "…", "secret": "…", "passphrase": "…", "chainlink_api_key": "…"}'
    try:
        given = msgspec.json.decode(read_private(path, SETTING), type=dict[str, str | None])
    except msgspec.DecodeError:
        raise ConfigError(f"{SETTING}: {path} must hold JSON like {form}") from None
    values = {name.lower().replace("_", ""): (value or "").strip() for name, value in given.items()}
    values = {_SPELLINGS.get(name, name): value for name, value in values.items() if value}
    if missing := [shown for name, shown in _REQUIRED.items() if name not in values]:
        raise ConfigError(f"{SETTING}: {path} lacks {', '.join(missing)}")
    for name in values.keys() & _SIMULATED.keys():
        add_secret(values[name])
    return values


class PolyBolt:
    """Implements `PriceSource`. The simulator takes any credentials, so there a file is optional."""

    def __init__(self, settings: Settings, *, simulated: bool) -> None:
        prices = settings.prices
        if not (prices.credentials_file or simulated):
            raise NoCredentials(NO_CREDENTIALS)
        self.url = urljoin(settings.exchange_config.connections.ws_url, "prices") if simulated else prices.url or URL
        self._credentials = read_credentials(prices.credentials_file) if prices.credentials_file else _SIMULATED
        self._has_key = "chainlinkapikey" in self._credentials
        self._spot_provider = prices.spot_provider or (CHAINLINK if self._has_key else PYTH)

    def codec(self) -> "PolyBoltCodec":
        return PolyBoltCodec(self._credentials, self._provider_of)

    def obstacle(self, key: PriceKey) -> str | None:
        return NO_CHAINLINK_KEY if self._provider_of(key) == CHAINLINK and not self._has_key else None

    def _provider_of(self, key: PriceKey) -> str:
        if key.kind == TWAP:
            return CHAINLINK
        if self._spot_provider == PYTH and key.symbol in PYTH_LACKS:
            return BINANCE
        return self._spot_provider


class _Point(Struct):
    timestamp: int = 0
    full_accuracy_value: str = ""


class _Payload(_Point):
    symbol: str = ""
    source: str | None = None
    window_seconds: int = 0
    data: list[_Point] | None = None


class _Frame(Struct):
    op: str | None = None
    rid: str | int | None = None
    code: str = ""
    provider: str | None = None
    channel: str | None = None
    seq: int | None = None
    dropped: int | None = None
    snapshot: bool = False
    payload: _Payload | None = None


_decode = msgspec.json.Decoder(_Frame).decode


class PolyBoltCodec:
    """Each request has one subscription, because an answer names only the request."""

    def __init__(self, credentials: dict[str, str], provider_of: Callable[[PriceKey], str]) -> None:
        self._credentials, self._provider_of = credentials, provider_of
        self._numbers = itertools.count(1)
        self._requests: dict[str, PriceKey] = {}
        self._providers: dict[PriceKey, str] = {}  # as acknowledged, which may not be as asked
        self._seqs: dict[str, int] = {}

    def login(self) -> str:
        given = self._credentials
        auth = {"apiKey": given["apikey"], "secret": given["secret"], "passphrase": given["passphrase"]}
        key = {"chainlink_api_key": given["chainlinkapikey"]} if "chainlinkapikey" in given else {}
        return msgspec.json.encode({"op": "auth", "rid": "auth", "auth": auth, **key}).decode()

    def subscribe(self, key: PriceKey) -> str:
        self._requests[rid := str(next(self._numbers))] = key
        return self._request("subscribe", rid, key)

    def unsubscribe(self, key: PriceKey) -> str:
        return self._request("unsubscribe", str(next(self._numbers)), key)

    def read(self, frame: str | bytes) -> list[PriceEvent]:
        try:
            message = _decode(frame)
        except (ValueError, RecursionError):  # if it was a tick, the next `seq` shows the loss
            return []
        if message.op:
            return self._answer(message)
        if (kind := _KINDS.get(message.channel or "")) is None or message.payload is None:
            return []
        return [*self._losses(kind, message), *self._ticks(kind, message.payload, snapshot=message.snapshot)]

    def _request(self, op: str, rid: str, key: PriceKey) -> str:
        chosen: dict[str, Any] = {"symbol": key.symbol, "provider": self._provider_of(key)}
        chosen |= {"window_seconds": key.window_secs} if key.kind == TWAP else {}
        subscription = {"channel": CHANNELS[key.kind], "filter": chosen}
        return msgspec.json.encode({"op": op, "rid": rid, "subscriptions": [subscription]}).decode()

    def _answer(self, message: _Frame) -> list[PriceEvent]:
        key = self._requests.pop(str(message.rid), None)
        if message.op == "authed":
            return [LoggedIn()]
        if message.op == "subscribed" and key and message.provider:
            self._providers[key] = message.provider
        if message.op == "error" and (key or message.rid == "auth" or message.code.startswith("auth")):
            reason = _REFUSALS.get(message.code) or f"the venue refuses it: {group_name(message.code)[:40]}"
            return [Refused(None if message.code.startswith("auth") else key, reason)]
        return []

    def _losses(self, kind: str, message: _Frame) -> list[PriceEvent]:
        last, seq = self._seqs.get(kind), message.seq
        if seq is not None:
            self._seqs[kind] = seq
        skipped = last is not None and seq is not None and seq > last + 1
        return [Lost(kind)] if skipped or message.dropped else []

    def _ticks(self, kind: str, payload: _Payload, *, snapshot: bool) -> list[PriceEvent]:
        key = PriceKey(payload.symbol.lower(), kind, payload.window_seconds if kind == TWAP else 0)
        given = (payload.data or ()) if snapshot else [payload]
        points = [(point.timestamp, value) for point in given if (value := _exact(point.full_accuracy_value))]
        provider = payload.source or self._providers.get(key)
        return [Ticks(key, group_name(provider)[:40], points)] if provider and points else []


def _exact(text: str) -> str | None:
    """Never the float beside it, and never rounded."""
    text = text.rstrip("0").rstrip(".") if "." in text else text
    return spell(Decimal(text)) if is_amount(text) and Decimal(text) else None
