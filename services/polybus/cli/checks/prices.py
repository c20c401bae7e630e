"""Whether the credentials give reference prices."""

import asyncio
import contextlib

from polybus.cli.checks.results import CheckResult, expect
from polybus.exchange.prices import NoCredentials, PriceExchange, PriceKey, Refused
from polybus.exchange.protocol import Exchange
from polybus.prices.socket import listen
from polybus.prices.streams import WAITING, PriceStreams
from polybus.runtime.config import ConfigError, Settings
from polybus.runtime.ports import SystemClock
from polybus.wire.books import LIVE
from polybus.wire.prices import FROM_TICK, SPOT, TWAP

KEYS = PriceKey("btcusd", SPOT), PriceKey("btcusd", TWAP, 60)
LISTEN_SECS = 8.0
_WITHOUT = "All else works without them. See docs/reference/prices.md."


async def examine_prices(exchange: Exchange, settings: Settings, *, simulated: bool) -> list[CheckResult]:
    if not isinstance(exchange, PriceExchange):
        return []
    if simulated and not settings.prices.credentials_file:
        return [CheckResult("prices", "ok", "the simulator's need no credentials")]
    try:
        source = exchange.price_source(settings, simulated=simulated)
    except NoCredentials as error:
        return [CheckResult("prices", "warn", str(error), "All else works without them.")]
    except ConfigError as error:
        return [CheckResult("prices", "fail", str(error), _WITHOUT)]
    streams = PriceStreams(lambda message: None, SystemClock(), settings.prices.max_silent_secs)
    streams.want(KEYS, "")
    for key in KEYS:
        if obstacle := source.obstacle(key):
            streams.receive(Refused(key, obstacle))
    listening = asyncio.create_task(listen(source, streams))
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(LISTEN_SECS):
            while not listening.done() and any(price.reason == WAITING for price in streams.prices.values()):
                await asyncio.wait([listening], timeout=0.05)
    listening.cancel()
    await asyncio.wait([listening])
    results = []
    for key, price in streams.prices.items():
        name = "spot price" if key.kind == SPOT else "TWAP price"
        if price.status != LIVE:
            results.append(CheckResult(name, "warn" if source.obstacle(key) else "fail", str(price.reason), _WITHOUT))
        else:
            detail, fix = f"{key.symbol} {price.value} from {price.provider}", "Only Chainlink's gives a price to beat."
            results.append(expect(name, key.kind == SPOT or price.provider == FROM_TICK, detail, fix, "warn"))
    return results
