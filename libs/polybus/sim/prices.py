"""Simulated coins, and the socket that serves their prices as PolyBolt does."""

import json
import math
import random
from collections import deque
from collections.abc import Callable
from decimal import Decimal
from itertools import islice
from statistics import NormalDist
from typing import Any

from polybus.sim.faults import Faults
from polybus.sim.timeline import Timeline

TWAP_SECS = 60
SNAPSHOT_SECS = 120
HISTORY_SECS = 600
DELAY_MS = 300
"""From a tick's timestamp until it is sent."""
VOLATILITY = 0.00008
"""Of one second, as a share of the price."""
LEVELS = {"btc": 65_000, "eth": 3200, "sol": 150, "bnb": 600}
SPOT, TWAP = "price.crypto", "price.crypto.twap"
PROVIDER_BASIS = {"chainlink": Decimal(1), "pyth": Decimal("1.00002"), "binance": Decimal("1.0004")}
PYTH_LACKS = ("hypeusd", "zecusd")
"""A subscription to them is accepted, and gets no ticks."""
_PLACES = Decimal("1e-12")

Json = dict[str, Any]


class Coin:
    """A random walk with one step a second. Times are Unix seconds, within the last `HISTORY_SECS`."""

    def __init__(self, name: str, seed: int, now: int) -> None:
        self._random = random.Random(f"coin {name} {seed}")
        self._spots = deque([Decimal(LEVELS.get(name, 20))], maxlen=HISTORY_SECS + TWAP_SECS)
        self._last = now - HISTORY_SECS - TWAP_SECS
        self.spot(now)  # makes the history

    def spot(self, at: int) -> Decimal:
        return self._recent(at, 1)[0]

    def twap(self, at: int) -> Decimal:
        return (sum(self._recent(at, TWAP_SECS), Decimal()) / TWAP_SECS).quantize(_PLACES)

    def chance_above(self, level: Decimal, now: int, end: int) -> float:
        """That the TWAP at `end` is at least `level`, knowing the prices up to `now`."""
        left = end - now
        if left <= 0:
            return float(self.twap(end) >= level)
        spot, unknown = float(self.spot(now)), min(left, TWAP_SECS)
        mean = (float(sum(self._recent(now, TWAP_SECS - unknown))) + unknown * spot) / TWAP_SECS
        variance_secs = left - unknown + unknown**3 / (3 * TWAP_SECS**2)
        return 1 - NormalDist(mean, spot * VOLATILITY * math.sqrt(variance_secs)).cdf(float(level))

    def _recent(self, at: int, count: int) -> list[Decimal]:
        while self._last < at:
            self._last += 1
            self._spots.append(round(self._spots[-1] * Decimal(1 + self._random.gauss(0, VOLATILITY)), 8))
        back = min(self._last - at, HISTORY_SECS)
        return list(islice(reversed(self._spots), back, back + count))


class PriceSocket:
    """`send` takes each frame, or None when the socket is to be cut."""

    def __init__(self, send: Callable[[Json | None], None]) -> None:
        self.send = send
        self.logged_in = self.has_chainlink_key = self.stalled = False
        self.providers: dict[tuple[str, str], str] = {}
        """By channel and symbol."""
        self.seqs = {SPOT: 0, TWAP: 0}


class PriceChannel:
    """It takes any credentials that are complete."""

    def __init__(self, timeline: Timeline, faults: Faults, seed: int, series: tuple[str, ...]) -> None:
        names = {name.partition("-")[0] for name in series}
        self.coins = {f"{name}usd": Coin(name, seed, timeline.ms // 1000) for name in names}
        self.sockets: list[PriceSocket] = []
        self._timeline, self._faults = timeline, faults
        self._missing: set[int] = set()
        self._latest = (timeline.ms - DELAY_MS) // 1000
        if self.coins:
            self._schedule()

    def receive(self, socket: PriceSocket, text: str) -> None:
        try:
            request = json.loads(text)
            answer = {"rid": request.get("rid")}
            if request["op"] == "auth":
                socket.send(answer | self._log_in(socket, request))
            elif request["op"] in ("subscribe", "unsubscribe"):
                for each in request["subscriptions"]:
                    self._change(socket, request["op"], each["channel"], each["filter"], answer)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            socket.send({"op": "error", "code": "bad_request"})

    def _log_in(self, socket: PriceSocket, request: Json) -> Json:
        is_complete = all(request["auth"].get(name) for name in ("apiKey", "secret", "passphrase"))
        if not is_complete or self._faults.trigger("price_login"):
            return {"op": "error", "code": "auth_invalid"}
        socket.logged_in, socket.has_chainlink_key = True, bool(request.get("chainlink_api_key"))
        return {"op": "authed"}

    def _change(self, socket: PriceSocket, op: str, channel: str, chosen: Json, answer: Json) -> None:
        symbol, provider, answer = chosen["symbol"], chosen.get("provider"), answer | {"channel": channel}
        errors = {
            "auth_required": not socket.logged_in,
            "provider_required": provider not in PROVIDER_BASIS,
            "chainlink_key_required": provider == "chainlink" and not socket.has_chainlink_key,
            "bad_filter": channel not in socket.seqs or (channel == TWAP and chosen.get("window_seconds") != TWAP_SECS),
        }
        if code := next((code for code, applies in errors.items() if applies), None):
            socket.send(answer | {"op": "error", "code": code})
        elif op == "unsubscribe":
            socket.providers.pop((channel, symbol), None)
            socket.send(answer | {"op": "unsubscribed"})
        else:
            socket.providers[channel, symbol] = "binance" if self._faults.trigger("price_fallback") else str(provider)
            socket.send(answer | {"op": "subscribed", "provider": socket.providers[channel, symbol]})
            recent = range(self._latest - SNAPSHOT_SECS + 1, self._latest + 1)
            times = recent if self._has_ticks(socket, channel, symbol) else ()
            data = [self._point(socket, channel, symbol, at) for at in times if at not in self._missing]
            self._send(socket, channel, symbol, {"data": data}, snapshot=True)

    def _schedule(self) -> None:
        self._timeline.at(1000 * (self._latest + 1) + DELAY_MS, self._tick)

    def _tick(self) -> None:
        self._latest = at = self._latest + 1
        self._schedule()
        self._missing.discard(at - SNAPSHOT_SECS)
        if self._faults.trigger("price_skip"):
            self._missing.add(at)
            return
        for socket in self.sockets:
            if self._faults.trigger("price_cut"):
                socket.send(None)
            socket.stalled = socket.stalled or bool(self._faults.trigger("price_stall"))
            for channel, symbol in () if socket.stalled else socket.providers:
                if self._faults.trigger("price_drop"):
                    socket.seqs[channel] += 1
                elif self._has_ticks(socket, channel, symbol):
                    self._send(socket, channel, symbol, self._point(socket, channel, symbol, at))

    def _has_ticks(self, socket: PriceSocket, channel: str, symbol: str) -> bool:
        is_lacking = socket.providers[channel, symbol] == "pyth" and symbol in PYTH_LACKS
        return symbol in self.coins and not is_lacking

    def _point(self, socket: PriceSocket, channel: str, symbol: str, at: int) -> Json:
        coin = self.coins[symbol]
        value = (coin.twap(at) if channel == TWAP else coin.spot(at)) * PROVIDER_BASIS[
            socket.providers[channel, symbol]
        ]
        return {"timestamp": 1000 * at, "value": float(value), "full_accuracy_value": f"{value:f}"}

    def _send(self, socket: PriceSocket, channel: str, symbol: str, body: Json, **marks: bool) -> None:
        socket.seqs[channel] += 1
        window = {"window_seconds": TWAP_SECS} if channel == TWAP else {}
        payload = {"symbol": symbol, "source": socket.providers[channel, symbol], **window, **body}
        head = {"v": 1, "channel": channel, "seq": socket.seqs[channel], "ts": self._timeline.ms}
        socket.send(head | marks | {"payload": payload})
