"""What keeps real orders off until everything is in order, and the key out of sight."""

import json
import logging
import os
import subprocess
import sys

import msgspec
import pytest
from redis import ResponseError

from polybus.cli.up import logins
from polybus.polymarket.exchange import Polymarket
from polybus.polymarket.trading.hosts import venue_hosts
from polybus.polymarket.trading.key import read_key
from polybus.registry import Registry, connect_redis
from polybus.runtime import log
from polybus.runtime.config import ConfigError
from polybus.runtime.messages.reports import Report
from polybus.trader.guards import VenueAgreement, nats_fault, redis_fault
from polybus.trader.live import choose_wallet
from polybus.trading.core.entries import AccountOpened
from polybus.trading.core.positions import EventPosition
from polybus.trading.ledgers import Journals, Ledgers
from tests.live.loopback.sitecustomize import VARIABLE
from tests.live.rig import GUARD, LIMITS, key_file, live_values
from tests.support.servers import nats_server, redis_server
from tests.support.settings import make_settings

KEY = "4c" * 32
REAL = {
    f"exchange_config.connections.{name}": url
    for name, url in Polymarket.defaults["exchange_config"]["connections"].items()
}


@pytest.mark.parametrize("left_out", [*LIMITS, "live.accounts"])
def test_live_needs_names_and_every_limit(tmp_path, left_out):
    assert not make_settings().live.enabled
    values = live_values(tmp_path)
    del values[left_out]
    with pytest.raises(ConfigError, match=left_out.removeprefix("live.")):
        make_settings(values)


@pytest.mark.parametrize(
    ("text", "encoding"), [(f"0x{KEY}\n", "utf-8"), (f" {KEY.upper()}\r\n", "utf-8-sig"), (f'"0x{KEY}"', "utf-16")]
)
def test_a_key_is_read_however_it_was_saved(tmp_path, text, encoding):
    assert read_key(key_file(tmp_path, text, encoding)) == f"0x{KEY}"


def test_no_error_or_log_shows_the_key(tmp_path):
    for text in KEY[:-1], "ff" * 32, "word " * 12:
        with pytest.raises(ConfigError, match="64 hex digits") as error:
            read_key(key_file(tmp_path, text))
        assert text[:9] not in str(error.value)
    for setting in "live.key_file", "live.wallet", "live.private_key":
        with pytest.raises(ConfigError, match=setting) as error:
            make_settings({setting: f"0x{KEY}"})
        assert KEY not in str(error.value)
    read_key(path := key_file(tmp_path, KEY))
    record = logging.LogRecord("any", logging.ERROR, "", 0, f"failed with 0x{KEY.upper()}", None, None)
    assert json.loads(log._Formatter("trader", True).format(record))["message"] == "failed with 0x***"
    path.chmod(0o640)
    with pytest.raises(ConfigError, match="chmod 600"):
        read_key(path)


@pytest.mark.parametrize("name", REAL)
def test_a_mixture_of_real_and_simulated_hosts_is_refused(name):
    assert (venue_hosts(make_settings(REAL)).source, venue_hosts(make_settings()).source) == ("venue", "sim")
    for values in {name: REAL[name]}, {key: url for key, url in REAL.items() if key != name}:
        with pytest.raises(ConfigError, match="must all be"):
            venue_hosts(make_settings(values))


def test_discovery_and_every_ingestor_must_report_our_venue():
    report = Report(service="discovery", member="d", sent_us=0, uptime_secs=0, http="", cpu=0, rss_bytes=0, venue="a")
    agreement = VenueAgreement("a")

    def hear(now, **changes):
        agreement.hear(msgspec.structs.replace(report, **changes), now)
        return agreement.refusal(now)

    assert "no ingestor" in hear(0)
    assert hear(1, service="ingestor") is None
    assert "no discovery" in hear(7, service="ingestor")
    assert "other uses b" in hear(8, service="ingestor", member="other", venue="b")
    assert "other uses b" in hear(9)
    hear(70)
    assert hear(70, service="ingestor") is None


def test_a_journal_keeps_to_its_venue_and_while_it_has_positions_to_its_wallet():
    journal = Journals(Ledgers(1), lambda message: None).of["live"]
    choose_wallet(journal, "simulator", "0xa")
    journal.append(AccountOpened("maker", 0))
    with pytest.raises(ConfigError, match="traded at simulator"):
        choose_wallet(journal, "venue", "0xa")
    choose_wallet(journal, "simulator", "0xb")
    journal.ledger.state.accounts["maker"].events["event"] = EventPosition(False)
    with pytest.raises(ConfigError, match="another wallet, 0xb"):
        choose_wallet(journal, "simulator", "0xa")


async def test_a_nats_that_takes_anonymous_connections_is_refused(nats_url):
    assert "anonymous" in await nats_fault(make_settings({"nats_url": nats_url}))
    with nats_server("--user", "a", "--pass", "b") as server:
        closed = server.url.replace("//", "//a:b@")
        assert await nats_fault(make_settings({"nats_url": closed})) is None
        assert "anonymous" in await nats_fault(make_settings({"nats_url": [closed, nats_url]}))
    with pytest.raises(ConnectionError):
        await nats_fault(make_settings({"nats_url": closed}))


@pytest.mark.parametrize(
    ("options", "password", "fault"),
    [
        (("yes", "always"), "secret", None),
        (("yes", "always"), "", "password"),
        (("yes", "everysec"), "secret", "appendfsync"),
        (("no", "always"), "secret", "appendonly"),
    ],
)
async def test_redis_must_sync_each_write_and_need_a_password(tmp_path, options, password, fault):
    flags = "--dir", tmp_path, "--appendonly", options[0], "--appendfsync", options[1], "--requirepass", password
    with redis_server(*flags) as server:
        settings = make_settings({"redis_url": server.url.replace("//", f"//:{password}@")})
        async with connect_redis(settings) as redis:
            found = await redis_fault(settings, redis)
    assert found is None if fault is None else fault in found


async def test_a_workers_login_reads_the_registry_and_cannot_touch_the_journal():
    with redis_server("--requirepass", "a", "--user", "worker", "on", ">b", *logins.WORKER_ACL.split()) as server:
        async with connect_redis(make_settings({"redis_url": server.url.replace("//", "//worker:b@")})) as redis:
            assert await Registry(redis).market("0x1") is None
            script = await redis.script_load("return redis.call('DEL', 'polybus:trader:halt')")
            for command in "SET polybus:trader:halt 1", "DEL polybus:1:plan:head", "FLUSHALL", f"EVALSHA {script} 0":
                with pytest.raises(ResponseError):
                    await redis.execute_command(*command.split())


@pytest.mark.parametrize(
    "call", ["socket.getaddrinfo('192.0.2.1', 9)", "uvloop.run(uvloop.new_event_loop().getaddrinfo('192.0.2.1', 9))"]
)
def test_a_child_process_is_kept_on_loopback(tmp_path, call):
    """A numeric address is looked up, which sends nothing even if the check fails."""
    variables = os.environ | {"PYTHONPATH": str(GUARD), VARIABLE: str(tmp_path / "hosts")}
    ran = subprocess.run([sys.executable, "-c", f"import socket, uvloop; {call}"], env=variables, capture_output=True)
    assert b"is not on loopback" in ran.stderr
    assert (tmp_path / "hosts").read_text() == "192.0.2.1\n"
