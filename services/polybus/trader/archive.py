"""Moves the ledgers' finished rows into the history. Until they are there, they are part of every snapshot."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence

from polybus.history.store import History, HistoryError
from polybus.runtime.log import Log
from polybus.trading.core.entries import RowsArchived
from polybus.trading.system import TradingSystem
from polybus.wire.errors import NOT_READY, RequestError
from polybus.wire.history import Row

ROWS_PER_WRITE = 2000
FAILING = "cannot write the history, whose rows wait in Redis meanwhile"

log = Log(__name__)


class Archiver:
    def __init__(self, history: History, store: Callable[[TradingSystem], Awaitable[None]]) -> None:
        """`store` waits until the journal is stored, and raises `RequestError` unless the system still acts."""
        self._history, self._store, self._lock = history, store, asyncio.Lock()
        self.problem: str | None = None

    async def flush(self, system: TradingSystem) -> None:
        """Write the rows that there are now. Raises `RequestError`."""
        async with self._lock:
            for journal in system.journals.of.values():
                rows = list(journal.ledger.state.unarchived)
                for start in range(0, len(rows), ROWS_PER_WRITE):
                    await self._store(system)  # the history must have nothing that the journal could still lose
                    batch = rows[start : start + ROWS_PER_WRITE]
                    await self._write(batch)
                    if not system.context.leads():
                        raise RequestError(NOT_READY, "another trader is taking over")
                    journal.append(RowsArchived(len(batch)), urgent=False)

    async def write_stored(self, system: TradingSystem) -> None:
        """For a trader that stops. The next one writes the same rows again, to no effect."""
        if system.queue.stored == system.queue.length:
            with contextlib.suppress(RequestError):
                await self._write([row for ledger in system.ledgers.of.values() for row in ledger.state.unarchived])

    async def _write(self, rows: Sequence[Row]) -> None:
        try:
            await asyncio.to_thread(self._history.write, rows)
        except HistoryError as error:
            self.problem = f"{FAILING}: {error}"
            log.sparingly(FAILING, cause=str(error))
            raise RequestError(NOT_READY, str(error)) from None
        self.problem = None
