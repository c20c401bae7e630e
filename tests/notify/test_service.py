"""The notify service beside a real trader, with receivers on loopback."""

import contextlib
import socket
import time

import msgspec
from redis import Redis

from polybus.client import connect
from polybus.notify.store import KEY, State
from polybus.wire import subjects
from polybus.wire.orders import GET_LEDGER, LedgerReport, Switch
from tests.deploy.monitoring import webhook
from tests.support.cluster import Cluster
from tests.support.servers import free_port
from tests.support.waiting import until


@contextlib.contextmanager
def silent_receiver():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"json://127.0.0.1:{listener.getsockname()[1]}/secret-token?rto=300"


async def test_two_services_send_each_event_once_whatever_other_receivers_do(tmp_path):
    with webhook() as (hook, bodies), silent_receiver() as silent:
        working, dead = hook.replace("http://", "json://"), f"json://127.0.0.1:{free_port()}/secret-token"
        values = {"notify.urls": f"{silent} {dead} {working}", "notify.min_interval_secs": 0, "log.level": "debug"}

        def told(text):
            return sum(body["message"].count(text) for body in bodies)

        def has_logged(process, message):
            return any(line["message"].startswith(message) for line in cluster.logs(process))

        with Cluster(tmp_path, values) as cluster, Redis.from_url(cluster.settings.redis_url) as redis:
            redis.set(KEY, msgspec.json.encode(State(summary_day=int(time.time() // 86400) - 2)))
            cluster.start("trader")
            async with connect(cluster.nats.url) as client:
                await client.request(GET_LEDGER, None, LedgerReport, timeout=60)
                await (await client.account("maker")).report()
                cluster.start("notify", "notify")  # now that there is an account for the summary
                await client.request(subjects.HALT, {"reason": "@everyone"}, Switch)
                await until(lambda: told("Trading is halted") and told("maker (paper): realised profit $0.00"))
                [leader] = [each for each in cluster.running["notify"] if has_logged(each, "reporting")]
                await until(lambda: has_logged(leader, "cannot deliver"))
                await until(lambda: sum(not box.lines for box in stored(redis).outboxes.values()) == 1)
                leader.kill()
                await client.request(subjects.RESUME, None, Switch)
                await until(lambda: told("the halt has ended"))
            assert (told("is halted"), told("the halt has ended"), told("@")) == (1, 1, 0)
            waiting = [" ".join(box.lines) for box in stored(redis).outboxes.values()]
            assert sum("is halted" in lines and "has ended" in lines for lines in waiting) == 2

            cluster.values["notify.urls"] = f"{dead} {working}"
            trial = await cluster.command("notify", "test")
            assert trial.returncode == 1 and "1 (JSON): FAILED" in trial.stdout and told("This is a trial") == 1
            cluster.values["notify.urls"] = "jsn://127.0.0.1/secret-token"
            shown, refused = await cluster.command("config", "notify"), await cluster.command("notify", "serve")
            assert refused.returncode and "URL number 1" in refused.stderr and "notify.urls" in shown.stdout
            printed = [each.stdout + each.stderr for each in (trial, shown, refused)]
            assert "secret-token" not in "".join(printed + [log.read_text() for log in tmp_path.glob("*.log")])


def stored(redis):
    return msgspec.json.decode(redis.get(KEY), type=State)
