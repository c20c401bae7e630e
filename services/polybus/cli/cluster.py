"""`status` and `recycle`."""

from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import RenderableType
from rich.text import Text

from polybus.cli.connection import with_client
from polybus.cli.tables import cell, check_counts, checks_in_force, console, health_line, source_label, table
from polybus.cli.terminal import AsJson, ConfigFile, print_json
from polybus.wire.health import OFFLINE, ClusterStatus, MemberStatus
from polybus.wire.recycle import RecycleRequest, Recycling
from polybus.wire.subjects import RECYCLE


def status(config: ConfigFile = None, as_json: AsJson = False) -> None:
    reply = with_client(config, lambda client: client.status())
    if as_json:
        print_json(reply)
    else:
        for part in describe(reply):
            console().print(part)
    raise typer.Exit(int(reply.health.level >= OFFLINE))


def recycle(
    shard: Annotated[int | None, typer.Argument(min=0, max=2**31, help="Default: every shard.")] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    reply = with_client(config, lambda client: client.request(RECYCLE, RecycleRequest(shard), Recycling))
    if as_json:
        print_json(reply)
    elif reply.shards:
        print(f"Replacing the sockets of shard {', '.join(map(str, reply.shards))}. `polybus status` shows their ages.")
    else:
        print("There are no shards to recycle.")


def describe(reply: ClusterStatus) -> Iterator[RenderableType]:
    health, coverage, governor = reply.health, reply.health.coverage, reply.governor
    if label := source_label(health.source):
        yield Text(label, "bold yellow")
    yield health_line(health)
    yield from (cell(f"  {reason}") for reason in health.reasons)
    if health.followed_not_live:
        yield cell(f"  followed and not live: {', '.join(health.followed_not_live[:10])}")
    yield from (cell(f"  {line(health.checks)}") for line in (checks_in_force, check_counts))
    limit = f", limited by {health.limited_by}" if health.limited_by else ""
    yield cell(
        f"{coverage.catalogue} in the catalogue, {coverage.eligible} eligible, {coverage.followed} followed,"
        f" {coverage.shed} shed; {coverage.tokens} of {governor.budget_tokens} tokens{limit}"
    )
    yield cell(
        f"Venue lag {_ms(health.venue_lag_ms)}; our latency p50 {_ms(governor.p50_ms)}, p99 {_ms(governor.p99_ms)}"
    )
    if governor.decisions:
        yield cell(f"Governor: {governor.decisions[-1].action}, {governor.decisions[-1].detail}")
    members = (
        [each.member, _span(each.uptime_secs), f"{each.cpu:.0%}", each.rss_bytes // 2**20, _holds(each), _address(each)]
        for each in reply.members
    )
    yield from ("", table(["member", ">up", ">cpu", ">MB", "holds", "http"], members))
    shards = (
        [s.shard, s.owner, f"{s.covered}/{s.markets}", s.tokens, f"{s.events_per_sec:.0f}", s.breaker, s.reconnects]
        for s in reply.shards
    )
    yield from ("", table([">shard", "owner", ">covered", ">tokens", ">events/s", "breaker", ">reconnects"], shards))
    yield from (cell(f"  shard {shard.shard}: {shard.last_error}") for shard in reply.shards if shard.last_error)
    legs = (
        [
            f"{s.shard}/{x.leg}",
            x.role,
            x.state,
            _span(x.age_secs),
            x.messages,
            x.races_won,
            x.parse_errors,
            _ms(x.round_trip_ms),
        ]
        for s in reply.shards
        for x in s.legs
    )
    yield from ("", table(["shard/leg", "role", "state", ">age", ">messages", ">first", ">errors", ">ping"], legs))


def _holds(member: MemberStatus) -> str:
    parts = [f"shards {','.join(map(str, member.shards))}"] if member.shards else []
    parts += [f"{len(member.partitions)} partitions"] if member.partitions else []
    parts += [f"{count} {status}" for status, count in member.books.items() if count]
    parts += [f"NOT READY: {member.not_ready}"] if member.not_ready else []
    return ", ".join([*parts, *member.alerts])


def _address(member: MemberStatus) -> str:
    return member.http.removeprefix("http://")


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f} ms"


def _span(secs: float) -> str:
    unit, size = next(
        (unit, size) for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)) if size == 1 or secs >= 2 * size
    )
    return f"{secs // size:.0f}{unit}"
