"""The worked example in docs/internals/merging.md is what the arbiter does."""

import json
import re

from tests.ingestor.test_merge import Follower, change
from tests.support.cluster import ROOT


def test_each_row_of_the_worked_example():
    text = (ROOT / "docs/internals/merging.md").read_text()
    rows = re.findall(r"^\| ([AB]) \| (.+?) \| (.+?) \|", text, re.MULTILINE)
    assert len(rows) > 10
    follower = Follower(0, 1)
    for leg, delivered, result in rows:
        follower.forwarded.clear()
        follower.signals.clear()
        if delivered == "closes":
            follower.arbiter.drop("AB".index(leg), "closed")
        else:
            ms, price, size = re.fullmatch(r"`(\d+) ([\d.]+)=(\d+)`", delivered).groups()
            follower.give("AB".index(leg), change(int(ms), price, int(size)))
        events = map(json.loads, follower.forwarded)
        forwarded = [f"`{ms} {price}={size}`" for ms, levels in events for price, size in levels.items()]
        nothing = "nothing" if delivered == "closes" else "dropped"
        assert (", ".join(forwarded + follower.signals) or nothing) == result, (leg, delivered)
