"""Subscriptions that are matched in this process, by the rules of NATS."""

from polybus.runtime.bus.connection import Subscription

MAX_CACHED = 100_000


def matches(pattern: str, subject: str) -> bool:
    wanted, parts = pattern.split("."), subject.split(".")
    if wanted[-1] == ">" and len(parts) >= len(wanted):
        wanted[-1:] = "*" * (len(parts) - len(wanted) + 1)
    return len(wanted) == len(parts) and all(each in ("*", part) for each, part in zip(wanted, parts, strict=True))


class LocalSubscriptions(dict[str, list[Subscription]]):
    """Indexed by a subject, it gives those that match."""

    def __init__(self) -> None:
        self.all: dict[Subscription, None] = {}

    def add(self, subscription: Subscription) -> Subscription:
        self.all[subscription] = None
        self.clear()
        return subscription

    def remove(self, subscription: Subscription) -> None:
        self.all.pop(subscription, None)
        self.clear()

    def __missing__(self, subject: str) -> list[Subscription]:
        if len(self) >= MAX_CACHED:
            self.clear()
        found = self[subject] = [each for each in self.all if matches(each.subject, subject)]
        return found
