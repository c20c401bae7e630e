"""Raw frames to typed events in the official SDK, which keeps no books. Prints the CPU seconds."""

import json
import sys

from polymarket._internal.streams.clob.market_protocol import parse_events

from benchmarks.timing import one_pass, read_frames


def work(frames: list[bytes]) -> None:
    dropped = sum(parse_events(json.loads(frame))[1] for frame in frames)
    assert not dropped, f"the SDK refused {dropped} frames"


print(json.dumps({"secs": one_pass(work, read_frames(sys.argv[1]))}))
