"""Raw frames to typed events in the official SDK, which keeps no books. Prints the CPU seconds."""

import json
import sys

from polymarket._internal.streams.clob.market_protocol import parse_events

from benchmarks.timing import cpu_secs, read_frames

frames = read_frames(sys.argv[1])


def work() -> None:
    dropped = sum(parse_events(json.loads(frame))[1] for frame in frames)
    assert not dropped, f"the SDK refused {dropped} frames"


print(json.dumps({"secs": cpu_secs(lambda: work)}))
