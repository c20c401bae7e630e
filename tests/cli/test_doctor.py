import json

import pytest

from polybus.cli.checks import doctor as module
from polybus.cli.checks.doctor import check_agreement, check_clock, examine_venue
from polybus.exchange.stream import DELTA, Event
from polybus.sim import SimSettings
from polybus.sim.server import serve
from tests.support.cluster import Cluster
from tests.support.settings import make_settings, venue_urls


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(module, "QUIET_SECS", 0.15)


async def results(save_to=None, settings=None, **fault):
    async with serve(SimSettings(**{"markets": 4, "rate": 300, "series": (), **(settings or {})}), port=0) as sim:
        if fault:
            sim.venue.inject(**fault)
        secs = 0.2 if fault or save_to else 2
        results = await examine_venue(make_settings(venue_urls(f"{sim.host}:{sim.port}")), secs, save_to)
        assert not sim.venue.provocations
    assert all(verdict.fix for verdict in results if verdict.result in ("warn", "fail"))
    return {verdict.check: verdict.result for verdict in results}


async def test_every_assumption_holds_on_the_simulator():
    checks = ["Gamma", "REST books", "socket", "clock", "ping", "opening books", "two sockets", "unsubscribe"]
    checks += ["seq type", "seq counts", "seq agreement", "sequence check", "tick size", "trade hashes"]
    checks += ["best prices", "later books", "REST content", "REST timestamp"]
    assert await results() == dict.fromkeys([*checks, "prices"], "ok")


async def test_a_venue_without_numbers_or_marked_opening_books_only_warns():
    found = await results(settings={"numbering": "none", "opening_tick_size": False})
    assert (found["sequence check"], found["opening books"], found["unsubscribe"]) == ("warn", "ok", "ok")
    assert "fail" not in found.values()


async def test_listening_ends_when_there_are_enough_events(monkeypatch):
    monkeypatch.setattr(module, "ENOUGH_EVENTS", 1000)
    monkeypatch.setattr(module, "REST_AFTER_SECS", 0.1)
    async with serve(SimSettings(markets=4, rate=500, series=()), port=0) as sim:
        results = await examine_venue(make_settings(venue_urls(f"{sim.host}:{sim.port}")), 600)
    assert {verdict.result for verdict in results} == {"ok"}


async def test_the_frames_of_both_sockets_are_saved_as_they_came(tmp_path):
    path = tmp_path / "frames.jsonl"
    assert (await results(path))["saved frames"] == "ok"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [line["received_us"] for line in lines] == sorted(line["received_us"] for line in lines)
    for socket in (1, 2):
        frames = [line["frame"] for line in lines if line["socket"] == socket]
        assert "PONG" in frames
        assert any(frame.endswith("]\n") and len(json.loads(frame)) == 8 for frame in frames)


async def test_a_run_without_frames_leaves_an_earlier_file_alone(tmp_path):
    path = tmp_path / "frames.jsonl"
    path.write_text("earlier")
    assert (await results(path, kind="refuse"))["saved frames"] == "skip"
    assert path.read_text() == "earlier"


async def test_an_unwritable_path_is_refused_before_any_check(tmp_path):
    path = tmp_path / "missing" / "frames.jsonl"
    done = await Cluster(tmp_path).command("doctor", "--save", str(path))
    assert (done.returncode, done.stdout) == (1, "")
    assert f"cannot write {path}: No such file or directory" in done.stderr


@pytest.mark.parametrize(
    ("fault", "check", "result"),
    [
        ({"kind": "sparse_numbers"}, "sequence check", "warn"),
        ({"kind": "ignore_unsubscribe"}, "unsubscribe", "warn"),
        ({"kind": "withhold_book", "settings": {"rate": 0}}, "opening books", "fail"),
        ({"kind": "refuse"}, "socket", "fail"),
        ({"kind": "rest_error", "status": 403}, "REST books", "fail"),
    ],
)
async def test_a_broken_assumption_is_named(fault, check, result, monkeypatch):
    if check in ("unsubscribe", "opening books"):  # these wait for what never comes
        monkeypatch.setattr(module, "ANSWER_SECS", 1.5)
    assert (await results(**fault))[check] == result


@pytest.mark.parametrize(
    ("other", "result"), [([1, 2, 3, 4, 5], "ok"), ([2, 3, 3, 4, 5, 6], "ok"), ([1, 2, 4, 5], "warn"), ([], "skip")]
)
def test_two_sockets_agree_if_they_differ_only_at_the_ends_or_by_repeats(other, result):
    one, two = ([Event(DELTA, b"", "m", ms, identity=ms) for ms in times] for times in ([1, 2, 3, 4, 5], other))
    assert check_agreement(one, two).result == result


@pytest.mark.parametrize(("delay_ms", "result"), [(40, "ok"), (-500, "warn"), (5000, "warn"), (None, "skip")])
def test_the_clock(delay_ms, result):
    assert check_clock(delay_ms).result == result


async def test_with_nothing_reachable_each_failure_has_its_remedy(tmp_path):
    cluster = Cluster(tmp_path)  # never started, so its addresses are closed ports
    cluster.values["redis_url"] = cluster.redis.url.replace("//", "//:hunter2@")
    done = await cluster.command("doctor", "--json")
    failed = {each["check"]: each["fix"] for each in json.loads(done.stdout)["checks"] if each["result"] == "fail"}
    assert done.returncode == 1 and failed.keys() == {"Redis", "NATS", "Gamma", "socket"} and all(failed.values())
    assert "hunter2" not in done.stdout + done.stderr
