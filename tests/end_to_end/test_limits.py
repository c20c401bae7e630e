"""The real processes under a memory cap, given more than the stated limits."""

import json
import sys
from collections import Counter

import nats
import psutil
import pytest

from tests.support.cluster import FEED, Cluster
from tests.support.truth import sim, until_exact, watching
from tests.support.waiting import until

CAP_BYTES = 300 * 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
async def test_floods_and_oversized_input_are_refused_and_the_books_stay_true(tmp_path):
    with Cluster(tmp_path, {"sim.markets": 4, "sim.rate": 50, "sim.series": []}) as cluster:
        cluster.start(*FEED)
        services = [cluster.running[name][0] for name in FEED[1:]]
        async with watching(cluster, 4) as (feed, _):
            for process in services:
                psutil.Process(process.pid).rlimit(psutil.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
            nc, codes = await nats.connect(cluster.nats.url), Counter()

            async def count(reply):
                codes[reply.subject.removeprefix("answer."), json.loads(reply.data or "{}").get("code")] += 1

            async def is_refused(name, subject, body, code, times):
                for _ in range(times):
                    await nc.publish(f"pm.v1.{subject}", body, reply=f"answer.{name}")
                await nc.flush(60)
                return codes[name, code]

            await nc.subscribe("answer.*", cb=count)
            for case in (
                ("books", f"get.book.{next(iter(feed.held()))}", b"", "over_limit", 6000),
                ("strangers", "get.top.0x404", b"", "over_limit", 6000),
                ("searches", "get.markets", b'{"query": "a"}', "over_limit", 6000),
                ("large", "get.market", b" " * 1_000_000, "bad_request", 40),
                ("nested", "ctl.follow", b'{"x":' + b"[" * 16_000, "bad_request", 100),
            ):
                await until(lambda case=case: is_refused(*case))
            await nc.close()
            await sim(cluster, "inject", kind="huge_book")
            await sim(cluster, "inject", kind="cut")
            await until_exact(cluster, feed)
        assert [process.poll() for process in services] == [None] * 4
        assert not [line for process in services for line in cluster.logs(process) if "traceback" in line]
