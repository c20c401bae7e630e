"""Decides when a problem has begun or ended. There is no I/O here, and no clock."""

from collections.abc import Collection, Iterable

from polybus.notify.problems import Problem


class ProblemTracker:
    """For the problems of one source. While that does not answer, do not call `observe`, and nothing ends."""

    def __init__(self, reported: dict[str, Problem]) -> None:
        """`reported` has those whose beginning has been reported, and is changed in place."""
        self._reported = reported
        self._present_since: dict[str, float] = {}
        self._absent_since: dict[str, float] = {}

    def observe(
        self, problems: Iterable[Problem], now: float, undecided: Collection[str] = ()
    ) -> tuple[list[Problem], list[Problem]]:
        """Returns those that have begun, and those that have ended. An `undecided` key does not end."""
        present: dict[str, Problem] = {}
        for problem in problems:
            present.setdefault(problem.key, problem)
        absent = [key for key in self._reported if key not in present and key not in undecided]
        self._present_since = {key: self._present_since.get(key, now) for key in present}
        self._absent_since = {key: self._absent_since.get(key, now) for key in absent}
        begun = [
            problem
            for key, problem in present.items()
            if key not in self._reported and now - self._present_since[key] >= problem.begin_after_secs
        ]
        over = [key for key in absent if now - self._absent_since[key] >= self._reported[key].end_after_secs]
        self._reported.update({problem.key: problem for problem in begun})
        return begun, [self._reported.pop(key) for key in over]
