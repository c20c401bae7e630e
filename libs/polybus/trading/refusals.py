"""Each account's refusals and rejections, by cause. They are kept in memory only, and are not in the journal."""

from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Final

from polybus.runtime.text import plain_line
from polybus.wire.accounts import AccountUpdate, RefusalCount, RefusalKind, RefusedRequest

MAX_CAUSES: Final = 20
"""For each account. Further causes are counted as `OTHER`."""
OTHER: Final = "other"
MAX_LATEST: Final = 10
MAX_CODE_LENGTH: Final = 40
MAX_DETAIL_LENGTH: Final = 300


class RefusalLog:
    def __init__(self) -> None:
        self.on_refusal: Callable[[RefusedRequest, int], None] = lambda refused, count: None
        """Also gets how often its account has had that cause."""
        self._counts: dict[str, dict[tuple[RefusalKind, str], RefusalCount]] = {}
        self._latest: dict[str, deque[RefusedRequest]] = {}

    def note(self, account: str, kind: RefusalKind, request: str, code: str, detail: str, at_us: int) -> None:
        """The caller makes sure that the account exists, which bounds their number."""
        code = plain_line(code, MAX_CODE_LENGTH)
        if account not in self._counts:
            self._counts[account], self._latest[account] = {}, deque(maxlen=MAX_LATEST)
        counts = self._counts[account]
        cause = code if (kind, code) in counts or len(counts) < MAX_CAUSES else OTHER
        before = counts.get((kind, cause))
        count = before.count + 1 if before else 1
        counts[kind, cause] = RefusalCount(account=account, kind=kind, code=cause, count=count, last_us=at_us)
        detail = plain_line(detail, MAX_DETAIL_LENGTH)
        refused = RefusedRequest(account=account, kind=kind, request=request, code=code, detail=detail, at_us=at_us)
        self._latest[account].appendleft(refused)
        self.on_refusal(refused, count)

    def note_update(self, update: AccountUpdate) -> None:
        """Counts what was accepted, and then ended without being carried out."""
        if (order := update.order) and order.state == "rejected" and update.fill is None:
            self.note(order.account, "rejected", "order", order.reason or OTHER, order.detail or "", order.updated_us)
        elif (failed := update.conversion) and failed.state == "failed":
            code, detail = failed.reason or OTHER, failed.detail or ""
            self.note(failed.account, "rejected", failed.kind, code, detail, failed.updated_us)

    def forget(self, account: str) -> None:
        self._counts.pop(account, None)
        self._latest.pop(account, None)

    def counts(self, account: str | None = None) -> list[RefusalCount]:
        """Of one account or of all, the most recent cause first."""
        tables = self._counts.values() if account is None else [self._counts.get(account, {})]
        return sorted((each for table in tables for each in table.values()), key=lambda each: -each.last_us)

    def latest(self, account: str, most: int = MAX_LATEST) -> list[RefusedRequest]:
        """Newest first."""
        return list(islice(self._latest.get(account, ()), most))
