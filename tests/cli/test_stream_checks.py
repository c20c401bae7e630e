"""`doctor` finds out each rule that the simulator can follow."""

import re

import pytest

from polybus.cli.checks.capture import Capture
from polybus.cli.checks.content import ContentChecks
from polybus.cli.checks.numbering import NumberingChecks
from polybus.polymarket.codec import PolymarketCodec
from polybus.polymarket.rest import split_books
from tests.sim.subscriber import make_venue, run


def survey(midway=None, held=10, rewrite=lambda socket, text: text, **settings):
    """The verdicts on two seconds of two sockets. `midway` is called with the venue before REST is asked."""
    venue, codec = make_venue(**{"markets": 12, "rate": 400, "history": False, **settings}), PolymarketCodec()
    tokens = [token for market in list(venue.markets.values())[:held] for token in market.tokens]
    sockets, captures = (venue.connect(), venue.connect()), (Capture(codec), Capture(codec))
    for socket in sockets:
        run(venue, 50)
        socket.receive(codec.subscribe(tokens, first=True))
    run(venue, 1000)
    if midway:
        midway(venue)
    rest = split_books(venue.clob.books(tokens).body)
    run(venue, 1000)
    for socket, capture in zip(sockets, captures, strict=True):
        for text in socket.due():
            capture.add(rewrite(socket.id, text).encode(), int(venue.now_ms * 1000))
    results = NumberingChecks(*captures).results() + ContentChecks(codec, captures, rest).results()
    assert all(verdict.fix for verdict in results if verdict.result == "warn")
    return {verdict.check: verdict for verdict in results}


def warnings(found):
    assert all(verdict.result != "fail" for verdict in found.values())
    return {check for check, verdict in found.items() if verdict.result == "warn"}


def counts(scope, entries, burst, book):
    return f"{scope}; entries share a value: {entries}; a burst shares one: {burst}; a book takes one: {book}"


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize(
    ("numbering", "counted", "sockets", "check"),
    [
        ("token", counts("each token or market", "yes", "no", "no"), "agree", "holds:"),
        ("market", counts("each token or market", "yes", "no", "no"), "agree", "holds:"),
        ("entry", counts("each market", "no", "no", "no"), "agree", "does not hold"),
        ("burst", counts("each token or market", "yes", "yes", "no"), "agree", "holds:"),
        ("socket", counts("each token, on each socket", "yes", "no", "yes"), "differ", "holds:"),
        ("sparse", counts("the venue", "no", "no", "not seen"), "agree", "does not hold"),
        ("constant", "nothing: it never rises", "agree", "cannot be used"),
    ],
)
def test_each_rule_is_recognised(numbering, counted, sockets, check, seed):
    found = survey(numbering=numbering, seed=seed, held=5)
    assert found["seq counts"].detail == counted
    assert found["seq agreement"].detail.startswith(f"the sockets {sockets}")
    assert found["sequence check"].detail.startswith(check)
    assert warnings(found) == (set() if check == "holds:" else {"sequence check"})
    assert all(verdict.result != "skip" for verdict in found.values())


def test_one_counter_for_each_socket_is_told_from_one_for_the_venue():
    def renumber(socket, text):
        return re.sub(r'"seq": ?(\d+)', lambda match: f'"seq":{int(match[1]) + 1000 * socket}', text)

    assert survey(numbering="sparse", held=12)["seq counts"].detail.startswith("the venue;")
    assert survey(numbering="sparse", held=12, rewrite=renumber)["seq counts"].detail.startswith("each socket;")


@pytest.mark.parametrize(("as_text", "name"), [(False, "number"), (True, "string")])
def test_the_type_of_seq(as_text, name):
    assert survey(seq_as_text=as_text)["seq type"].detail.startswith(f"{name}, on ")


def test_without_numbers_the_warning_names_the_checks_that_remain():
    found = survey(numbering="none", hashes=True)
    assert warnings(found) == {"seq type", "sequence check"}
    assert (found["seq type"].detail, found["seq counts"].detail) == ("absent", "the changes have no numbers")
    assert all(word in found["sequence check"].fix for word in ("best prices", "REST"))


def test_malformed_numbers_are_told_from_absent_ones():
    found = survey(rewrite=lambda _, text: re.sub(r'"seq": ?\d+', '"seq":[]', text))
    assert found["seq type"].detail == "empty or malformed"
    assert warnings(found) == {"seq type", "sequence check"}


@pytest.mark.parametrize("rate", [0, 3])
def test_too_little_traffic_is_said_to_be_so(rate):
    found = survey(rate=rate)
    assert not warnings(found)
    for check in ("seq counts", "seq agreement", "sequence check"):
        assert found[check].result == "skip"
        assert "too few changes" in found[check].detail


def test_one_loss_is_a_hole_and_leaves_the_rule_recognised():
    def midway(venue):
        venue.inject("lose", socket=1, count=1)
        for size in "12":
            venue.set_levels(next(iter(venue.markets)), {"0.01": size})

    found = survey(midway)
    assert re.match(r"holds, and found holes: \d+ rises by one, 1 skips", found["sequence check"].detail)
    assert found["seq counts"].detail == counts("each token or market", "yes", "no", "no")


@pytest.mark.parametrize("present", [True, False])
def test_tick_sizes_and_transaction_hashes(present):
    found = survey(opening_tick_size=present, transaction_hashes=present)
    assert not warnings(found)
    for check in ("tick size", "trade hashes"):
        having, total = map(int, re.findall(r"\d+", found[check].detail))
        assert total > 10
        assert having == (total if present else 0)


@pytest.mark.parametrize("rate", [0, 400])
@pytest.mark.parametrize(("meaning", "words"), [("change", "of the last change"), ("reply", "of the reply")])
def test_what_the_rest_timestamp_means(meaning, words, rate):
    found = survey(rest_timestamp=meaning, rate=rate)
    assert found["REST timestamp"].detail.startswith(f"the time {words}")
    assert found["REST content"].detail.startswith("20 of 20")


def test_a_change_that_was_never_sent_shows_in_rest_and_in_a_later_book():
    def midway(venue):
        market = next(iter(venue.markets.values()))
        venue.inject("unannounced_change", market=market.id)
        if with_book:
            bids, asks = venue.truth(market.id).books[market.tokens[0]]
            venue.set_levels(market.id, dict(bids), dict(asks), replace=True)

    with_book = False
    assert warnings(survey(midway, rate=0)) == {"REST content"}
    with_book = True
    assert warnings(survey(midway, rate=0)) == {"later books"}


def test_a_lost_best_price_shows_at_the_end_of_the_next_burst():
    def midway(venue):
        market = next(iter(venue.markets))
        venue.set_levels(market, {"0.4": "1"}, {"0.6": "1"}, replace=True)
        venue.inject("lose", count=1)
        for price in ("0.5", "0.1", "0.2"):
            run(venue, 1)
            venue.set_levels(market, {price: "1"})

    assert "best prices" in warnings(survey(midway, rate=0, quirks=False))


@pytest.mark.parametrize("variant", ["unparsable", "nan"])
def test_an_unreadable_change_is_reported(variant):
    assert "unreadable" in warnings(survey(lambda venue: venue.inject("corrupt", variant=variant)))
