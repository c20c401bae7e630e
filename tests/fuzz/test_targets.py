"""A quick, seeded share of the fuzzing: each value in a sample is swapped for an awkward one."""

import re
import subprocess
import sys
from random import Random

import pytest

from tests.fuzz.targets import TARGETS
from tests.support.cluster import ROOT

VALUE = re.compile(rb'(?<=:) ?("(?:[^"\\]|\\.)*"|[-\d.]+|true|false|null)')
AWKWARD = [
    *(b"null", b"true", b"[]", b"{}", b"-1", b"0.5", b"1e999", b"9" * 30, b'""', b'"NaN"', b'"-1"', b'"1e400"'),
    *(
        b'"\\ud800"',
        b'"\\u0000 *.>"',
        b'"\xff"',
        b'"' + b"9" * 5000 + b'"',
        b'"0001-01-01T00:00:00+23:00"',
        b"[" * 5000,
    ),
]


@pytest.mark.parametrize("name", TARGETS)
def test_awkward_values_and_cuts_harm_nothing(name):
    target, samples = TARGETS[name]
    samples, rng = samples(), Random(1)
    for _ in range(150 if name == "recording" else 1200):
        sample = rng.choice(samples)
        if (values := list(VALUE.finditer(sample))) and rng.random() < 0.9:
            value = rng.choice(values)
            target(sample[: value.start()] + rng.choice(AWKWARD) + sample[value.end() :])
        else:
            target(sample[: rng.randrange(len(sample))])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_the_worst_frames_within_the_size_limit_fit_under_a_memory_cap():
    script = """
import logging, resource
from tests.fuzz.targets import *
from tests.simulation.world import EXCHANGE
logging.disable()
resource.setrlimit(resource.RLIMIT_DATA, (600 * 2**20,) * 2)
size = EXCHANGE.limits.max_frame_bytes
for unit in (b"[", b"0,", b"{},", b'{"market":"0x1"},', b'"market":"a"'):
    frame(b"[" + unit * (size // len(unit) - 2) + b"0]")
for kind in (frames.book(9, bids=[("0.5", "1")]), frames.delta(9, entry("BUY", "0.5", "1"))):
    level = kind[kind.index(b"[{") + 1 : kind.index(b"}]") + 1]
    frame(kind.replace(level, b",".join([level] * (size // (len(level) + 2)))))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr[-2000:]


def test_a_tick_size_with_too_many_decimals_never_reaches_a_record():
    target, samples = TARGETS["gamma"]
    row, count = re.subn(rb'(?<="orderPriceMinTickSize": )[\d.]+', b"0.0139465974", samples()[0])
    assert count
    target(row)
