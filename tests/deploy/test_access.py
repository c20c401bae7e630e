"""The NATS configurations in deploy/nats, and a Redis password."""

import contextlib
import json
import os
import shutil
import ssl
import subprocess

import aiohttp
import nats
import pytest

from polybus.cli.up import logins
from polybus.client import Unavailable, connect
from polybus.wire import accounts, bots, live, settings, subjects
from polybus.wire.orders import GET_LEDGER, LedgerReport, Switch
from tests.deploy.files import DEPLOY, make_secrets
from tests.support.cluster import FEED, Cluster
from tests.support.servers import Server, free_port, nats_server, program, redis_server
from tests.support.waiting import until

ORIGIN = "http://localhost:8000"
TRADING = [accounts.OPEN_ACCOUNT, accounts.PLACE, accounts.CANCEL]
FORBIDDEN = [
    subjects.book("group", "0x1"),
    subjects.top("group", "0x1"),
    subjects.trade("group", "0x1"),
    subjects.lifecycle("group", "0x1"),
    subjects.arb("group"),
    subjects.HEALTH,
    subjects.RECYCLE,
    subjects.HALT,
    subjects.RESUME,
    live.SETTLE,
    bots.CONTROL_BOT,
    bots.BOT_LOG,
    settings.APPLY_LIMITS,
    settings.APPLY_BOTS,
    accounts.account_subject("maker"),
    "polybus.feed.0",
    "_INBOX.forged",
]


def configured_nats(folder, name, variables):
    """A server on the users' file, with free ports on loopback in place of the container's."""
    shutil.copytree(DEPLOY / "nats", folder / "nats")
    port, websocket = free_port(), free_port()
    for path in (folder / "nats").glob("*.conf"):
        text = path.read_text().replace("port: 4280", f'listen: "127.0.0.1:{websocket}"')
        path.write_text(text.replace(":8222", f":{free_port()}"))
    quoted = [f"{key}='{value}'" for key, value in (variables | {"WEBSOCKET_ORIGIN": ORIGIN}).items()]
    argv = ["env", *quoted, program("nats-server"), "-c", folder / "nats" / name, "-a", "127.0.0.1", "-p", str(port)]
    return Server("nats", port, argv), f"127.0.0.1:{websocket}"


@contextlib.asynccontextmanager
async def raw(url, **options):
    """A plain connection, and the errors that the server sends it."""
    errors = []

    async def note(error):
        errors.append(str(error).lower())

    once = {"allow_reconnect": False, "max_reconnect_attempts": 1, "reconnect_time_wait": 0}
    connection = await nats.connect(url, error_cb=note, **once, **options)
    try:
        yield connection, errors
    finally:
        await connection.close()


async def assert_is_a_consumer(connection, errors, *, may_trade=False):
    forbidden = FORBIDDEN if may_trade else TRADING + FORBIDDEN
    for subject in TRADING + FORBIDDEN:
        await connection.publish(subject, b"{}")
    for subject in "polybus.>", ">", subjects.HALT, accounts.PLACE, f"{subjects.GET_BOOK}.*":
        await connection.subscribe(subject)
    await connection.subscribe("pm.v1.>")
    await connection.flush()
    await until(lambda: len(errors) >= len(forbidden) + 5)
    assert [error.split('"')[1] for error in errors] == [
        *map(str.lower, forbidden),
        *("polybus.>", ">", subjects.HALT, accounts.PLACE, f"{subjects.GET_BOOK}.*"),
    ]
    assert all("permissions violation" in error for error in errors)


async def websocket_reply(url, origin, login="{}", **options):
    """The server's answer to a login and a ping from a page at `origin`, or the HTTP status of its refusal."""
    try:
        async with aiohttp.ClientSession() as session, session.ws_connect(url, origin=origin, **options) as socket:
            await socket.receive_bytes()
            await socket.send_bytes(f"CONNECT {login}\r\nPING\r\n".encode())
            return (await socket.receive_bytes()).decode()
    except aiohttp.WSServerHandshakeError as error:
        return error.status


async def test_the_open_configuration_lets_one_page_in_as_a_consumer(tmp_path):
    server, websocket = configured_nats(tmp_path, "open.conf", {})
    with server:
        async with raw(server.url) as (local, errors), raw(f"ws://{websocket}") as (page, refusals):
            health = await page.subscribe(subjects.HEALTH)
            await assert_is_a_consumer(page, refusals)
            await local.publish(subjects.HEALTH, b"from the cluster")
            assert (await health.next_msg(30)).data == b"from the cluster"
            assert not errors
        assert "-ERR" not in await websocket_reply(f"ws://{websocket}", ORIGIN)
        assert await websocket_reply(f"ws://{websocket}", "https://example.org") == 403
        assert "Authorization Violation" in await websocket_reply(f"ws://{websocket}", ORIGIN, '{"user":"local"}')
        assert "Authorization Violation" in await websocket_reply(f"ws://{websocket}", ORIGIN, '{"user":"trader"}')
        async with raw(server.url, user="trader", password="") as (bot, errors):
            await assert_is_a_consumer(bot, errors, may_trade=True)


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """A cluster behind secure.conf and a Redis password, with secrets from the users' script."""
    folder = tmp_path_factory.mktemp("secured")
    secrets, certs = make_secrets(folder), folder / "certs"
    variables = {
        **{name.removeprefix("NATS_"): secret for name, secret in secrets.items() if name.startswith("NATS_")},
        "CERT_FILE": certs / "server.pem",
        "KEY_FILE": certs / "server-key.pem",
    }
    cluster = Cluster(folder, {"sim.markets": 3, "sim.rate": 30, "sim.series": [], "log.level": "debug"})
    cluster.nats, cluster.websocket = configured_nats(folder, "secure.conf", variables)
    cluster.redis = redis_server("--requirepass", secrets["REDIS_PASSWORD"])
    cluster.values |= {
        "nats_url": f"tls://127.0.0.1:{cluster.nats.port}",
        "nats.user": "polybus",
        "nats.password": secrets["NATS_SERVICE_PASSWORD"],
        "nats.tls_ca_file": certs / "ca.pem",
        "redis_url": f"redis://:{secrets['REDIS_PASSWORD']}@127.0.0.1:{cluster.redis.port}",
    }
    tls = ssl.create_default_context(cafile=certs / "ca.pem")
    tls.verify_flags |= ssl.VERIFY_X509_STRICT  # the default from Python 3.13 on
    cluster.secrets = secrets
    cluster.consumer = {"user": "consumer", "password": secrets["NATS_CONSUMER_PASSWORD"], "tls": tls}
    with cluster:
        cluster.start("sim", "trader")
        for name in FEED[1:]:
            role = logins.ROLE_OF_SERVICE[name]
            cluster.start(name, values={"nats.user": role, "nats.password": secrets[f"NATS_{role.upper()}_PASSWORD"]})
        yield cluster


async def test_a_consumer_subscribes_gets_and_follows_but_does_not_command(secured):
    async with connect(secured.values["nats_url"], timeout=60, **secured.consumer) as client:
        slug = (await (await client.subscribe()).book(timeout=60)).slug
        async with await client.follow(slug) as feed:
            assert (await feed.book(slug, timeout=60)).live
            assert (await client.find(slug)).slug == slug
        for subject in subjects.HALT, subjects.RESUME, subjects.RECYCLE:
            with pytest.raises(PermissionError, match=subject):
                await client.request(subject, None, Switch, timeout=0.3)


@pytest.mark.parametrize("transport", ["tls", "wss"])
async def test_a_consumer_publishes_no_prices(secured, transport):
    url = secured.values["nats_url"] if transport == "tls" else f"wss://{secured.websocket}"
    async with raw(url, **secured.consumer) as (connection, errors):
        await assert_is_a_consumer(connection, errors)


async def assert_is_a_worker(connection, errors):
    forbidden = [*TRADING, subjects.RESUME, live.SETTLE, subjects.order("group"), "polybus.report.ingestor"]
    for subject in "my.handler", *forbidden:
        await connection.publish(subject, b"{}")
    await connection.subscribe(accounts.PLACE)
    await until(lambda: len(errors) > len(forbidden))
    assert [error.split('"')[1] for error in errors] == [*forbidden, accounts.PLACE]


async def test_only_the_trader_login_places_orders_and_not_from_a_page(secured):
    url, secrets = secured.values["nats_url"], secured.secrets
    bot = secured.consumer | {"user": "trader", "password": secrets["NATS_TRADER_PASSWORD"]}
    async with raw(url, **bot) as (connection, errors):
        await assert_is_a_consumer(connection, errors, may_trade=True)
    login = json.dumps({"user": "trader", "pass": bot["password"]})
    assert "Authorization Violation" in await websocket_reply(
        f"wss://{secured.websocket}", ORIGIN, login, ssl=bot["tls"]
    )
    async with raw(url, **bot | {"user": "worker", "password": secrets["NATS_WORKER_PASSWORD"]}) as worker:
        await assert_is_a_worker(*worker)


async def test_up_gives_each_role_the_same_rights(tmp_path):
    passwords = logins.passwords(tmp_path)
    (tmp_path / "nats.conf").write_text(logins.nats_config(passwords))
    with nats_server("-c", tmp_path / "nats.conf") as server:
        for role in "consumer", "trader":
            async with raw(server.url, user=role, password=passwords[role]) as (connection, errors):
                await assert_is_a_consumer(connection, errors, may_trade=role == "trader")
        async with raw(server.url, user="worker", password=passwords["worker"]) as worker:
            await assert_is_a_worker(*worker)


async def rights(url, role, password):
    """Which of some telling subjects the role may publish to, and subscribe to."""
    reports = [f"polybus.report.{name}" for name in ("gateway", "recorder", "notify", "bots", "ingestor")]
    probes = [*TRADING, *FORBIDDEN, *reports, subjects.FOLLOW, bots.GET_BOTS, "polybus.interest", "polybus.beat.bots"]
    async with raw(url, user=role, password=password) as (connection, errors):
        for subject in probes:
            await connection.publish(subject, b"{}")
            await connection.subscribe(subject)
        await connection.flush()
        await connection.flush()  # the first ping can overtake what the library had queued
    return [
        {subject for subject in probes if not any(f'{action} to "{subject.lower()}"' in error for error in errors)}
        for action in ("publish", "subscription")
    ]


async def test_only_bots_may_place_orders_and_compose_and_up_agree_on_every_role(tmp_path):
    passwords = logins.passwords(tmp_path)
    (tmp_path / "live.conf").write_text(logins.nats_config(passwords))
    (tmp_path / "paper.conf").write_text(logins.nats_config())
    with (
        configured_nats(tmp_path, "open.conf", {})[0] as compose,
        nats_server("-c", tmp_path / "live.conf") as live_up,
        nats_server("-c", tmp_path / "paper.conf") as paper_up,
    ):
        for role in "trader", *set(logins.ROLE_OF_SERVICE.values()):
            may_publish, may_hear = found = await rights(compose.url, role, "")
            assert found == await rights(live_up.url, role, passwords[role]) == await rights(paper_up.url, role, "")
            assert (accounts.PLACE in may_publish) == (role == "trader") and accounts.PLACE not in may_hear
            assert not may_publish & {subjects.RESUME, bots.CONTROL_BOT, settings.APPLY_LIMITS}
            if role in ("gateway", "recorder", "notifier"):
                assert {subject for subject in may_publish if not subject.startswith("polybus.")} == {bots.GET_BOTS}


async def test_a_consumer_cannot_have_a_service_publish_for_it(secured):
    """NATS checks the subject of a request, but not the one that it names for the reply."""
    url = secured.values["nats_url"]
    async with connect(url, timeout=60, **secured.consumer) as client, raw(url, **secured.consumer) as (plain, _):
        market = (await (await client.subscribe()).book(timeout=60)).market
        forged = await plain.subscribe(subjects.book("forged", market))
        for subject in f"{subjects.GET_BOOK}.{market}", subjects.GET_STATUS:
            await plain.publish(subject, reply=forged.subject)
            await plain.request(subject, timeout=30)  # answered after the one before it
        assert forged.pending_msgs == 0


async def test_an_operator_halts_and_no_secret_is_logged(secured):
    async with connect(secured.values["nats_url"], timeout=60, **secured.consumer) as client:
        await client.request(GET_LEDGER, None, LedgerReport)
    halted = await secured.command("halt")
    assert halted.returncode == 0, halted.stderr
    logs = "".join(path.read_text() for path in secured.folder.glob("*.log"))
    assert "connected to NATS" in logs
    assert not [name for name, secret in secured.secrets.items() if secret in logs]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"password": "wrong"}, "Authorization Violation"),
        ({"user": None, "password": None}, "Authorization Violation"),
        ({"tls": ssl.create_default_context()}, "CERTIFICATE_VERIFY_FAILED"),
    ],
)
async def test_a_failed_login_says_why(secured, change, cause):
    with pytest.raises(Unavailable, match=cause):
        await connect(secured.values["nats_url"], **secured.consumer | change)


def test_making_secrets_again_keeps_what_is_there(tmp_path):
    (tmp_path / ".env").write_text("REDIS_PASSWORD=mine")
    first = make_secrets(tmp_path, "DNS:desk.lan")
    certificate = (tmp_path / "certs/server.pem").read_text()
    assert first["REDIS_PASSWORD"] == "mine"
    assert len(set(first.values())) == 11
    assert make_secrets(tmp_path) == first
    assert (tmp_path / "certs/server.pem").read_text() == certificate
    assert "DNS:desk.lan" in subprocess.check_output(["openssl", "x509", "-text"], input=certificate, text=True)
    modes = {name: os.stat(tmp_path / "certs" / name).st_mode & 0o777 for name in ("", "ca.pem", "server-key.pem")}
    assert modes == {"": 0o755, "ca.pem": 0o644, "server-key.pem": 0o600}
