from tests.fuzz.targets import Pipeline
from tests.support import frames
from tests.support.frames import entry


def test_a_frame_is_parsed_once_for_both_legs_however_long_the_stream(monkeypatch):
    pipeline, parsed = Pipeline(), []
    split = pipeline.intake._codec.split
    monkeypatch.setattr("polybus.ingestor.intake.MAX_KEPT_BYTES", 100_000)
    monkeypatch.setattr(pipeline.intake._codec, "split", lambda frame: parsed.append(frame) or split(frame))
    for ms in range(10, 2010):
        frame = frames.delta(ms, entry("BUY", "0.3", str(ms)))
        pipeline.give(frame)
        pipeline.give(frame)
    assert 2000 <= len(parsed) < 2100
