"""Runs in NautilusTrader's own environment: keeps the books of the given rows, and notes when each change comes.

Every host that it can name is the benchmark's. SIGUSR1 makes it write its notes and end.
"""

import gc
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

from nautilus_trader.adapters.polymarket import (
    PolymarketDataClientConfig,
    PolymarketDataClientFactory,
    PolymarketInstrumentProviderConfig,
)
from nautilus_trader.common import DataActor, Environment
from nautilus_trader.live import LiveNode
from nautilus_trader.model import BookType, ClientId, InstrumentId, TraderId


class BookReader(DataActor):
    def on_start(self):
        for name in INSTRUMENTS:
            self.subscribe_book_deltas(InstrumentId.from_str(name), BookType.L2_MBP, client_id=CLIENT, managed=True)

    def on_book_deltas(self, deltas):
        NOTES.append((time.monotonic(), deltas.instrument_id, deltas.ts_event))


def write_notes():
    signal.sigwait([signal.SIGUSR1])
    NOTES_FILE.write_text(json.dumps([(at, str(name).split("-")[0], ns // 10**6) for at, name, ns in NOTES]))
    os._exit(0)


HOST, ROWS_FILE, NOTES_FILE = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
ROWS, CLIENT, NOTES = json.loads(ROWS_FILE.read_text()), ClientId("POLYMARKET"), []
INSTRUMENTS = [f"{row['conditionId']}-{token}.POLYMARKET" for row in ROWS for token in json.loads(row["clobTokenIds"])]

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
threading.Thread(target=write_notes, daemon=True).start()
gc.disable()
hosts = {f"base_url_{name}": f"http://{HOST}/{name}" for name in ("http", "gamma", "data_api")}
hosts |= {"base_url_ws": f"ws://{HOST}/ws/market", "base_url_rtds": f"ws://{HOST}/rtds"}
instruments = PolymarketInstrumentProviderConfig(market_slugs=[row["slug"] for row in ROWS])
settings = PolymarketDataClientConfig(instrument_config=instruments, resolve_poll_enabled=False, **hosts)
building = LiveNode.builder("benchmark", TraderId("BENCH-001"), Environment.LIVE)
node = building.add_data_client(None, PolymarketDataClientFactory(), settings).build()
node.add_actor(BookReader())
node.run()
