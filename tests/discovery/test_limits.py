"""Requests that discovery refuses, and what it says of them."""

import asyncio
import os
import re
import subprocess
import sys

import pytest

from polybus.client import RequestError, connect
from polybus.registry.capacity import Capacity
from polybus.runtime.bus.requests import parse_request
from polybus.wire.catalogue import FollowRequest, MarketRequest, SearchRequest, UnfollowRequest
from polybus.wire.orders import HaltRequest, LedgerRequest
from polybus.wire.recycle import RecycleRequest
from tests.discovery.pair import pair
from tests.discovery.rig import FILTER, Rig
from tests.support.listings import make_listing
from tests.support.settings import environment, make_settings
from tests.support.waiting import until

TOTAL = f"200 markets and 400 tokens in all; raise {FILTER}max_markets to 200 and {FILTER}max_subscriptions to 400"


@pytest.mark.parametrize(
    "shape", [FollowRequest, UnfollowRequest, MarketRequest, SearchRequest, HaltRequest, LedgerRequest, RecycleRequest]
)
def test_an_unknown_key_is_refused_by_name(shape):
    with pytest.raises(RequestError, match="`ttl`") as refusal:
        parse_request(b'{"ttl":5}', shape)
    assert refusal.value.code == "bad_request"


@pytest.mark.parametrize("markets", [200, 6000])
def test_the_values_that_a_refusal_names_are_the_least_that_suffice(markets):
    rig = Rig({"profile": "local"})
    rig.learn(*(make_listing(number, event="large") for number in range(markets)))
    with pytest.raises(RequestError, match=f"{markets} markets and {2 * markets} tokens") as refusal:
        rig.follow("event", "large")
    values = {key: int(value) for key, value in re.findall(r"(\S+) to (\d+)", str(refusal.value))}
    assert len(values) == (2 if markets == 200 else 3)
    for lowered in [None, *values]:
        capacity = Capacity.of(make_settings({key: value - (key == lowered) for key, value in values.items()}))
        assert capacity.exceeded(markets, 2 * markets, {2}) == (lowered and lowered.rpartition(".")[2])


async def test_200_names_get_one_message_with_their_total():
    values = {"profile": "local", "discovery.requests_per_sec": 1000}
    async with pair({"markets": 220, "catalogue": 0, "series": ()}, values) as cluster:
        names = [market.slug for market in cluster.venue.markets.values()][:200]
        await cluster.start("discovery", "governor")
        async with connect(cluster.nats.url) as client:
            with pytest.raises(RequestError, match=TOTAL):
                await client.follow(*names)

        async def withdrawn():
            return not (await cluster.ask("get.markets", {"followed": True}))["total"]

        await until(withdrawn)
        argv = [sys.executable, "-m", "polybus.cli", "follow", *names]
        env = os.environ | environment({"nats_url": cluster.nats.url})
        done = await asyncio.to_thread(subprocess.run, argv, env=env, capture_output=True, text=True)
        first, message = done.stderr.splitlines()
        assert first == "polybus: followed 50 of 200 names" and TOTAL in message
        await cluster.stop("discovery")
        await cluster.start("discovery", values={"follow.markets": names})
        [reason] = await until(lambda: [each for each in cluster.health["reasons"] if "cannot follow" in each])
        assert reason.startswith("cannot follow 150 of the names in [follow]") and TOTAL in reason
