"""NautilusTrader's side of `benchmarks.backtest`: an idle actor over a recording's `levels` table, given as CSV.

It runs in the peer's own environment. The data is loaded once. For each line on its input it runs an engine, and
writes the seconds of CPU that the run alone took to the file that its second argument names.
"""

import csv
import gc
import sys
import time
from pathlib import Path

from nautilus_trader import model
from nautilus_trader.backtest import BacktestEngine, BacktestEngineConfig
from nautilus_trader.common import DataActor
from nautilus_trader.execution import FixedFeeModel

DOLLARS = model.Currency.from_str("USD")
PRICE_DECIMALS, SIZE_DECIMALS = 4, 2
ENDS_AN_EVENT = 128
FAR_FUTURE_NS = 2**62


class IdleActor(DataActor):
    instruments = ()
    received = 0

    def on_start(self):
        for instrument in self.instruments:
            self.subscribe_book_deltas(instrument, model.BookType.L2_MBP, managed=True)

    def on_book_deltas(self, deltas):
        IdleActor.received += 1


def to_delta(instrument, row, is_last):
    at_ns = 1000 * int(row["at_us"])
    if row["kind"] == "clear":
        return model.OrderBookDelta.clear(instrument, 0, at_ns, at_ns)
    price, size = model.Price(float(row["price"]), PRICE_DECIMALS), model.Quantity(float(row["size"]), SIZE_DECIMALS)
    order = model.BookOrder(model.OrderSide.BUY if row["side"] == "bid" else model.OrderSide.SELL, price, size, 0)
    action = model.BookAction.UPDATE if size.as_double() else model.BookAction.DELETE
    return model.OrderBookDelta(instrument, action, order, ENDS_AN_EVENT if is_last else 0, 0, at_ns, at_ns)


def load(path):
    """The instruments, and one batch of deltas for each token of each event."""
    instruments, rows_by_event = {}, {}
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            if row["kind"] != "status":
                rows_by_event.setdefault((row["token"], row["epoch"], row["seq"]), []).append(row)
    batches = []
    for (token, _, _), rows in rows_by_event.items():
        if token not in instruments:
            instruments[token] = model.InstrumentId.from_str(f"TOKEN{len(instruments)}.POLYMARKET")
        deltas = [to_delta(instruments[token], row, row is rows[-1]) for row in rows]
        batches.append(model.OrderBookDeltas(instruments[token], deltas))
    return list(instruments.values()), batches


def make_engine(instruments, batches):
    engine = BacktestEngine(BacktestEngineConfig(bypass_logging=True, run_analysis=False))
    engine.add_venue(
        model.Venue("POLYMARKET"),
        model.OmsType.NETTING,
        model.AccountType.CASH,
        [model.Money(10_000, DOLLARS)],
        book_type=model.BookType.L2_MBP,
        queue_position=True,
        fee_model=FixedFeeModel(model.Money(0, DOLLARS)),
    )
    for instrument in instruments:
        option = model.BinaryOption(
            instrument,
            instrument.symbol,
            model.AssetClass.ALTERNATIVE,
            DOLLARS,
            0,
            FAR_FUTURE_NS,
            PRICE_DECIMALS,
            SIZE_DECIMALS,
            price_increment=model.Price(0.0001, PRICE_DECIMALS),
            size_increment=model.Quantity(0.01, SIZE_DECIMALS),
            ts_event=0,
            ts_init=0,
        )
        engine.add_instrument(option)
    engine.add_data(batches)
    engine.add_actor(IdleActor())
    return engine


def main(levels, answers):
    IdleActor.instruments, batches = load(levels)
    gc.collect()
    gc.freeze()
    with answers.open("w", buffering=1) as answer:
        for _ in sys.stdin:
            engine, IdleActor.received = make_engine(IdleActor.instruments, batches), 0
            began = time.process_time()
            engine.run()
            secs = time.process_time() - began
            assert IdleActor.received == len(batches)
            engine.dispose()
            print(secs, file=answer)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
