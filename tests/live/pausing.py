"""`python -m tests.live.pausing trader`: a trader that sends itself SIGSTOP at one step of an order or a transaction.

A test chooses the step by making a file of that name in the trader's folder. The trader deletes it as it stops.
"""

import functools
import inspect
import os
import signal
from pathlib import Path

from polybus.cli.main import main
from polybus.polymarket.trading import transaction_tracker
from polybus.polymarket.trading.clob import Clob
from polybus.polymarket.trading.relayer import Relayer
from polybus.polymarket.trading.sdk import Sdk
from polybus.polymarket.trading.transaction_tracker import TransactionTracker
from polybus.trader.store import Store
from polybus.trading.core import converter
from polybus.trading.core.engine import Engine
from polybus.trading.core.entries import OrderPlaced
from polybus.trading.core.sending import Sender


def pause_at(step):
    if step and (chosen := Path(step)).exists():
        chosen.unlink()
        os.kill(os.getpid(), signal.SIGSTOP)


def wrap(owner, name, *, before=None, after=None, only_if=lambda *args: True):
    method = getattr(owner, name)

    def plain(*args, **options):
        pause_at(before)
        result = method(*args, **options)
        pause_at(after)
        return result

    async def awaited(*args, **options):
        pause_at(before)
        applies = only_if(*args)
        result = await method(*args, **options)
        pause_at(applies and after)
        return result

    setattr(owner, name, functools.wraps(method)(awaited if inspect.iscoroutinefunction(method) else plain))


def stores_a_new_order(store, over, head, entries, halts):
    return isinstance(entries, list) and any(isinstance(entry, OrderPlaced) for _, entry in entries)


if __name__ == "__main__":
    wrap(Engine, "place", before="received")
    wrap(Sdk, "sign", after="signed")
    wrap(Store, "write", after="stored", only_if=stores_a_new_order)
    wrap(Clob, "post", before="posting", after="posted")
    wrap(Sender, "_last_check", after="checked")
    wrap(Relayer, "submit", before="transaction-stored", after="transaction-posted")
    wrap(Relayer, "status", before="transaction-id-stored")
    wrap(TransactionTracker, "forget", before="transaction-mined")
    # A transaction that was never posted is given up when its signature expires, which would take ten minutes.
    transaction_tracker.VALID_SECS, transaction_tracker.CLOCK_SECS, converter.SEND_WITHIN_US = 3, 0, 3_000_000
    main()
