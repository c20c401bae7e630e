"""What `doctor` infers about the venue's sequence numbers from two sockets on the same markets."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from polybus.cli.checks.capture import BOOKS, LISTEN_LONGER, Capture, TokenSubscription
from polybus.cli.checks.results import CheckResult, expect
from polybus.exchange import sequence
from polybus.exchange.stream import DELTA, Event

LEAST_CHANGES = 20
MOSTLY = 0.9
"""The share of observations that must fit a rule. The rest are taken for losses."""

_REMAINING = (
    "Books are still checked against the stream's own best prices and books, and against REST, so a lost change is "
    "found, but later. Please report this with the file from `polybus doctor --save FILE`."
)
_SEQ_VALUE = re.compile(rb'"seq"\s*:\s*(.)')


class _Step(NamedTuple):
    """From one number to the next within a token, a market or a socket. `rise` is None across epochs."""

    rise: int | None
    of_book: bool
    same_event: bool
    same_ms: bool


class NumberingChecks:
    """Describes the rule that the numbers follow, and tries ours on them."""

    def __init__(self, one: Capture, two: Capture) -> None:
        self._captures = one, two
        self._events = [_without_repeats(capture.of(DELTA, *BOOKS)) for capture in self._captures]
        self._deltas = [event for events in self._events for event in events if event.kind == DELTA]
        self._numbered = [event for event in self._deltas if _numbers(event)]

    def results(self) -> list[CheckResult]:
        return [self.seq_type(), self.seq_counts(), self.seq_agreement(), self.sequence_check()]

    def seq_type(self) -> CheckResult:
        events = [event for events in self._events for event in events]
        if not events:
            return CheckResult("seq type", "skip", "no book or change came")
        numbered = [event for event in events if _numbers(event)]
        if not numbered:
            present = any(_SEQ_VALUE.search(event.raw) for event in events)
            return CheckResult("seq type", "warn", "empty or malformed" if present else "absent", _REMAINING)
        types = {"string" if first == b'"' else "number" for each in numbered for first in _SEQ_VALUE.findall(each.raw)}
        detail = f"{' and '.join(sorted(types))}, on {len(numbered)} of {len(events)} books and changes"
        return expect("seq type", len(numbered) == len(events), detail, _REMAINING, "warn")

    def seq_counts(self) -> CheckResult:
        if len(self._numbered) < 2 * LEAST_CHANGES:
            return self._inconclusive("seq counts")
        by_token = self._steps(lambda _, token: token)
        by_market = self._steps(lambda event, _: event.market)
        by_socket = self._steps(lambda *_: "")
        if all(step.rise == 0 for step in by_token):
            return CheckResult("seq counts", "ok", "nothing: it never rises")
        shared, _, same_seq = self._agreement()
        per_socket = same_seq < MOSTLY * shared
        several = len({event.market for event in self._numbered}) > 1
        entries_share = _mostly([len({seq for _, _, seq in _numbers(event)}) == 1 for event in self._numbered])
        steps: list[_Step] = []
        if _is_dense(by_token):
            # Every change names both outcomes, so their counters can rise together like a single one.
            scope, steps = "each token or market" if entries_share and _is_dense(by_market) else "each token", by_token
        elif _is_dense(by_market):
            scope, steps = "each market", by_market
        elif several and _mostly([step.rise is not None and step.rise >= 0 for step in by_socket]):
            scope, steps = "each socket" if per_socket else "the venue", by_socket if _is_dense(by_socket) else []
        else:
            scope = "something unknown: it jumps"
        if per_socket and scope.startswith(("each token", "each market")):
            scope += ", on each socket"
        in_burst = [step.rise == 0 for step in by_token if step.same_ms and not (step.of_book or step.same_event)]
        traits = {
            "entries share a value": entries_share,
            "a burst shares one": _mostly(in_burst),
            "a book takes one": _mostly([step.rise == 1 for step in steps if step.of_book]),
        }
        words = {True: "yes", False: "no", None: "not seen"}
        return CheckResult(
            "seq counts", "ok", "; ".join([scope, *(f"{name}: {words[is_so]}" for name, is_so in traits.items())])
        )

    def seq_agreement(self) -> CheckResult:
        """Either answer is fine, because sockets are never merged by their numbers."""
        shared, same_epoch, same_seq = self._agreement()
        if shared < LEAST_CHANGES:
            return self._inconclusive("seq agreement")
        answer = "agree" if same_epoch == same_seq == shared else "differ"
        detail = (
            f"the sockets {answer}: of {shared} changes, {same_epoch} have the same epoch and {same_seq} the same seq"
        )
        return CheckResult("seq agreement", "ok", detail)

    def sequence_check(self) -> CheckResult:
        """Runs the ingestor's rule, as if no socket covered for the other."""
        rule, unsequenced = sequence.SequenceRule(), 0
        judged = [pair for each in self._captures for held in each.subscriptions() for pair in _follow(held)]
        for event, verdict in sorted(judged, key=lambda pair: pair[0].ms):
            if verdict.is_hole:
                rule.hole(verdict, event.market, event.ms / 1000, covered=False)
            elif event.kind == DELTA and verdict == sequence.NEXT:
                rule.rise()
            elif event.kind == DELTA and verdict == sequence.Verdict.UNSEQUENCED:
                rule.unsequenced()
                unsequenced += 1
        holes = rule.holes
        counts = (
            f"{rule.rises} rises by one, {holes['skip']} skips, {holes['lower']} falls, {holes['epoch']} new epochs"
        )
        if holes.total():
            answer = "holds, and found holes" if rule.trusted else "does not hold"
            fix = "A few holes are lost changes, which polybus repairs. If they are many, it ignores the numbers. "
            return CheckResult("sequence check", "warn", f"{answer}: {counts}", fix + _REMAINING)
        if unsequenced >= max(LEAST_CHANGES, rule.rises):
            detail = f"cannot be used: {unsequenced} changes have no number that would show a loss"
            return CheckResult("sequence check", "warn", detail, _REMAINING)
        if not rule.trusted:
            detail = (
                f"too few changes to tell: {rule.rises} of {sequence.RISES_TO_TRUST} rises, no skip; {LISTEN_LONGER}"
            )
            return CheckResult("sequence check", "skip", detail)
        return CheckResult("sequence check", "ok", f"holds: {counts}")

    def _inconclusive(self, check: str) -> CheckResult:
        if self._deltas and not self._numbered:
            return CheckResult(check, "skip", "the changes have no numbers")
        return CheckResult(check, "skip", f"too few changes to tell; {LISTEN_LONGER}")

    def _agreement(self) -> tuple[int, int, int]:
        """How many numbered changes came on both sockets, and how many of those with the same epoch, and `seq`."""
        one, two = (defaultdict[int, list[Event]](list) for _ in self._events)
        for copies, events in zip((one, two), self._events, strict=True):
            for event in events:
                if event.kind == DELTA and _numbers(event):
                    copies[event.identity].append(event)
        same: Counter[int] = Counter()
        shared = [identity for identity in one if len(one[identity]) == len(two.get(identity, ())) == 1]
        for identity in shared:
            ours, theirs = sorted(_numbers(one[identity][0])), sorted(_numbers(two[identity][0]))
            same.update(part for part in (1, 2) if [each[part] for each in ours] == [each[part] for each in theirs])
        return len(shared), same[1], same[2]

    def _steps(self, scope: Callable[[Event, str], str]) -> list[_Step]:
        """The steps on both sockets, if there were a counter for each value of `scope`."""
        steps = []
        for events in self._events:
            last: dict[str, tuple[str, int, Event]] = {}
            for event in events:
                for token, epoch, seq in _numbers(event):
                    if (key := scope(event, token)) in last:
                        last_epoch, last_seq, before = last[key]
                        if event.kind != DELTA and epoch == last_epoch and seq < last_seq:
                            continue  # a book that later changes have overtaken
                        rise = seq - last_seq if epoch == last_epoch else None
                        same_ms = before.kind == DELTA and before.ms == event.ms
                        steps.append(_Step(rise, event.kind != DELTA, before is event, same_ms))
                    last[key] = epoch, seq, event
        return steps


def _numbers(event: Event) -> list[tuple[str, str, int]]:
    """The token, epoch and `seq` of each entry that has them, lowest first."""
    found = [(each.token, each.epoch, each.seq) for each in event.numbers if each.epoch and each.seq is not None]
    return sorted(found, key=lambda each: each[2])


def _without_repeats(events: list[Event]) -> list[Event]:
    first: dict[object, Event] = {}
    for event in events:
        first.setdefault((event.identity, frozenset(_numbers(event))), event)
    return list(first.values())


def _mostly(observations: Sequence[bool]) -> bool | None:
    return sum(observations) >= MOSTLY * len(observations) if observations else None


def _is_dense(steps: list[_Step]) -> bool:
    return bool(_mostly([step.rise in (0, 1) for step in steps if not (step.of_book or step.same_event)]))


def _follow(held: TokenSubscription) -> Iterator[tuple[Event, sequence.Verdict]]:
    seen: set[int] = set()
    numbering = sequence.Numbering(held.openings.values(), lambda event: event.identity in seen)
    for early, events in ((True, held.early), (False, held.later)):
        for event in events:
            yield event, numbering.follow(event, early=early)
            seen.add(event.identity)
