from tests.fuzz.targets import two_markets
from tests.support import frames
from tests.support.frames import entry


def test_a_trade_from_the_far_future_does_not_shut_out_later_ones():
    pipeline = two_markets()
    for ms in (10**15, 8):
        pipeline.give(frames.event("last_trade_price", ms, asset_id=frames.YES, price="0.5", size="1", side="BUY"))
        pipeline.ingestor.recent.expire(1000)
    assert [each["event_ms"] for each in pipeline.published if each.get("type") == "trade"] == [10**15, 8]


def test_a_frame_is_parsed_once_for_both_legs_however_long_the_stream(monkeypatch):
    pipeline, parsed = two_markets(), []
    split = pipeline.ingestor._codec.split
    monkeypatch.setattr("polybus.ingestor.dispatcher.MAX_KEPT_BYTES", 100_000)
    monkeypatch.setattr(pipeline.ingestor._codec, "split", lambda frame: parsed.append(frame) or split(frame))
    for ms in range(10, 2010):
        frame = frames.delta(ms, entry("BUY", "0.3", str(ms)))
        pipeline.give(frame)
    assert 2000 <= len(parsed) < 2100
