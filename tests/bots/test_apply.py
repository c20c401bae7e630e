"""Applying limits to a trader that has a standby."""

import json
import signal

import pytest

from polybus.client import RequestError, connect
from polybus.wire.orders import GET_LEDGER, LedgerReport
from polybus.wire.settings import APPLY_LIMITS, Applied
from tests.support.cluster import Cluster


async def test_a_standby_that_missed_the_request_takes_over_with_the_applied_values(tmp_path):
    (file := tmp_path / "polybus.toml").write_text("")
    with Cluster(tmp_path, {"config": file, "data_dir": tmp_path}) as cluster:
        cluster.start("trader", "trader")
        async with connect(cluster.nats.url, timeout=60) as client:
            await client.account("maker", cash=100)
            is_active = {each: (await cluster.stats(each))["active"] for each in cluster.running["trader"]}
            standby, leader = sorted(is_active, key=is_active.get)
            standby.send_signal(signal.SIGSTOP)

            with pytest.raises(RequestError, match="unknown field"):
                await client.request(APPLY_LIMITS, {"trader": {"max_daily_loss": 9999}}, Applied)
            file.write_text("trader.max_daily_loss = -1")
            with pytest.raises(RequestError, match=r"trader\.max_daily_loss"):
                await client.request(APPLY_LIMITS, None, Applied)
            file.write_text("trader.max_daily_loss = 7\naccounts.maker.budget = 40")
            assert len((await client.request(APPLY_LIMITS, None, Applied)).changes) == 2
            assert (await client.account("maker", read_only=True)).cash == 40

            file.write_text("trader.max_daily_loss = 9999")  # an edit that nobody has applied
            leader.kill()
            standby.send_signal(signal.SIGCONT)
            assert (await client.request(GET_LEDGER, None, LedgerReport)).limits.max_daily_loss == 7
            assert (await client.account("maker", cash=100)).cash == 40

            standby.kill()
            stored = json.loads((await cluster.command("ledger", "--json")).stdout)
            assert stored["limits"]["max_daily_loss"] is None  # without a trader, the file's are not in force
