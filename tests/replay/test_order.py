"""A bot that is behind the replay still sees the recorded order and times, and no reply from its future."""

import asyncio

import pytest

from polybus.backtest import backtest
from polybus.client import MarketBook, RequestError, Timer, connect
from polybus.replay.player import ReplayPace
from tests.backtest.recordings import observer, random_recording
from tests.replay.test_player import LOSSLESS, start
from tests.support.settings import make_settings


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    return random_recording(tmp_path_factory.mktemp("recording"))[0]


@pytest.mark.parametrize("pacing", [LOSSLESS, ReplayPace(None, consumers=1)])
async def test_a_replay_shows_a_bot_what_a_backtest_does(nats_url, harness, pacing):
    expected, seen = [], []
    backtest(
        observer, harness.folder, params={"seen": expected, "trades": False}, start="+1s", settings=make_settings()
    )
    _, task = start(nats_url, harness, pacing, at="+1s")
    async with connect(nats_url) as client:
        while client.now_us != harness.read().start_us + 10**6:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await observer(client, seen, trades=False)
    await task
    assert sum(isinstance(item, Timer) for _, item in seen) > 30
    assert seen == expected


async def test_separate_streams_keep_the_recorded_order_between_them(nats_url, harness):
    recorded = [(line.at_us, bool(line.book)) for line in harness.read().seek("+1s").lines if line.book or line.trade]
    _, task = start(nats_url, harness, LOSSLESS, at="+1s")
    seen = []
    async with connect(nats_url) as client:
        feed = await client.follow("market-1")

        async def read(stream):
            async for item in stream:
                at_us = client.now_us
                await asyncio.sleep(0.002 * (len(seen) % 5 == 0))
                seen.append((at_us, isinstance(item, MarketBook)))

        await asyncio.gather(read(feed.books()), read(feed.trades()))
    await task
    assert seen[1:-1] == recorded


async def test_a_bot_that_sleeps_lets_the_replay_pass_and_cannot_trade_on_it(nats_url, harness):
    _, task = start(nats_url, harness, LOSSLESS)
    async with connect(nats_url) as client:
        events = (await client.follow("market-1")).events()
        await anext(events)
        before_us = client.now_us
        await client.sleep(12.5)
        assert client.now_us == before_us + 12_500_000
        with pytest.raises(RequestError, match="polybus backtest"):
            await client.account("bot")
        await client.sleep(3600)
        assert client.replay_end.complete
    await task
