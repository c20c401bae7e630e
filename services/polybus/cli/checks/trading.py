"""`doctor --trading`: whether a first real order would be accepted. It places nothing."""

from pathlib import Path
from typing import Literal

from redis import RedisError

from polybus.cli.checks.results import CheckResult, expect
from polybus.cli.connection import CHOSEN_BY_UP, load_running
from polybus.exchange.protocol import load_exchange
from polybus.exchange.trading import TradingExchange
from polybus.registry import connect_redis
from polybus.runtime.config import Loaded
from polybus.trader.guards import nats_fault, redis_fault

SERVERS = "Use `polybus up` or docker-compose.live.yml, which set this up; see docs/guides/going-live.md."


async def examine_trading(config: Path | None) -> list[CheckResult]:
    loaded = load_running(config)
    settings, exchange = loaded.settings, load_exchange(loaded.settings.exchange)
    if not isinstance(exchange, TradingExchange):
        return [CheckResult("exchange", "fail", f"{settings.exchange} cannot send orders")]
    live = settings.live
    detail = f"live: {', '.join(live.accounts + live.strategies)}" if live.enabled else "live trading is off"
    results = [expect("settings", live.enabled, detail, "Once the rest passes, set live.enabled = true.", "warn")]
    for finding in await exchange.check_trading(settings):
        otherwise: Literal["warn", "fail"] = "warn" if finding.is_warning else "fail"
        results.append(expect(finding.name, finding.fix is None, finding.detail, finding.fix or "", otherwise))
    return [*results, await _server(loaded, "nats"), await _server(loaded, "redis")]


async def _server(loaded: Loaded, name: str) -> CheckResult:
    settings, key = loaded.settings, f"{name}_url"
    if not loaded.is_set(key) and not (loaded.origins.get(key) == CHOSEN_BY_UP and settings.nats.user):
        return CheckResult(name, "skip", "`polybus up` sets it up when it starts with live trading on")
    try:
        async with connect_redis(settings) as redis:
            fault = await (nats_fault(settings) if name == "nats" else redis_fault(settings, redis))
    except (RedisError, OSError) as error:
        return CheckResult(name, "fail", str(error), f"Start it, or correct {key}.")
    return expect(name, fault is None, fault or "it needs a login, and is fit for live orders", SERVERS)
