"""How ingestors and workers get the plan: from Redis, or from the governor while Redis is away."""

from collections.abc import Callable

import msgspec

from polybus.registry.records import Assignment, Budget
from polybus.registry.registry import Registry
from polybus.registry.table import Table
from polybus.runtime.messages.plan import Plan
from polybus.runtime.ports import Port
from polybus.runtime.service.runner import Service

ASK = "polybus.plan.ask"
ANSWER = "polybus.plan.for"
ASK_SECS = 1.0

PlanTable = Table[Assignment, Budget]


def follow_plan(service: Service, registry: Registry, set_plan: Callable[[Plan], None]) -> None:
    """Call `set_plan` with the first plan and each change. An empty Redis is refilled."""
    table, plan = registry.plan, Plan()

    def revise(changed: set[str]) -> None:
        nonlocal plan
        if changed or not plan.version:
            plan = revised(plan, table, changed)
            set_plan(plan)

    async def watch() -> None:
        async for changed in table.watch(restore=True):
            revise(changed)

    def ask() -> None:
        if table.reachable_since is None:
            service.bus.publish(ASK, msgspec.json.encode((service.member, table.version)))

    def on_answer(subject: str, payload: bytes, reply: str) -> None:
        if (changed := table.take(payload)) is not None:
            revise(changed)

    service.bus.subscribe(f"{ANSWER}.{service.member}", on_answer)
    service.spawn(watch())
    service.every(ASK_SECS, ask)


def share_plan(port: Port, table: PlanTable) -> None:
    """Answer members that cannot reach Redis and have an older plan than `table`."""

    def answer(subject: str, payload: bytes, reply: str) -> None:
        member, version = msgspec.json.decode(payload, type=tuple[str, int])
        if table.version > version:
            port.publish(f"{ANSWER}.{member}", table.dump())

    port.subscribe(ASK, answer)


def revised(plan: Plan, table: PlanTable, changed: set[str]) -> Plan:
    markets, shard_of = dict(plan.markets), dict(plan.shard_of)
    followed, closed = set(plan.followed - changed), set(plan.closed - changed)
    for market in changed:
        before, row = markets.pop(market, None), table.rows.get(market)
        shard_of.pop(market, None)
        if row is None:
            continue
        if row.shard is None:
            closed.add(market)
            continue
        markets[market] = before if before is not None and before == row.record else row.record
        shard_of[market] = row.shard
        if row.followed:
            followed.add(market)
    return Plan(table.version, markets, shard_of, frozenset(followed), frozenset(closed))
