"""The demo and a Redis that the user named."""

import pytest
from redis import Redis

from polybus.cli.terminal import CommandError
from polybus.cli.up.isolation import external_redis
from polybus.cli.up.layout import lay_out
from polybus.runtime.config import load
from tests.support.settings import environment, make_settings


async def test_the_demo_uses_only_a_redis_without_real_data_and_cleans_up(redis_url):
    settings = make_settings({"redis_url": redis_url})
    with Redis.from_url(redis_url) as redis:
        redis.set("another-program", 1)
        async with external_redis(settings, demo=True):
            redis.set("polybus:ledger", "simulated")
            with pytest.raises(CommandError, match="holds a demo's data"):
                await external_redis(settings, demo=False).__aenter__()
        assert redis.keys() == [b"another-program"]
        async with external_redis(settings, demo=False):
            redis.set("polybus:ledger", "real")
        with pytest.raises(CommandError, match="which the demo would overwrite"):
            await external_redis(settings, demo=True).__aenter__()
        assert redis.get("polybus:ledger") == b"real"


def test_the_demo_keeps_the_users_tuning_and_none_of_their_markets_or_folders(tmp_path):
    mine = {"follow.markets": ["real"], "recorder.directory": "mine", "sim.plant_every_secs": 1, "http.port": 9100}
    variables = environment({**mine, "data_dir": tmp_path})
    layout = lay_out(load(environ=variables), demo=True, workers=3, consumers=["trader"])
    settings = load(environ=variables | layout.chosen).settings
    assert (settings.follow.markets, settings.sim.plant_every_secs) == ((), 1)
    assert settings.recorder.directory == tmp_path / "demo/recordings" and settings.data_dir != tmp_path
    names = ["sim", "discovery", "governor", "ingestor", "worker-1", "worker-2", "worker-3", "trader"]
    programs = [program for tier in layout.tiers for program in tier]
    assert [program.name for program in programs] == names
    assert [int(program.environment["POLYBUS_HTTP__PORT"]) for program in programs] == list(range(9100, 9108))
