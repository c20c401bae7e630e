"""A simulated Polymarket: the market channel, CLOB REST and Gamma, with known true books and faults on demand.

`Venue` is the whole simulation, without I/O or a clock. `polybus.sim.server.serve` puts one on a port.
Nothing here shares code with the adapter or the books that it is used to check.
"""

from polybus.runtime.config.sim import SimSettings
from polybus.sim.arbitrage import Plant
from polybus.sim.book import Depth
from polybus.sim.channel import Refusal
from polybus.sim.connection import Connection
from polybus.sim.faults import Fault
from polybus.sim.listing import Event, Market
from polybus.sim.reply import Reply
from polybus.sim.truth import State, Trade
from polybus.sim.venue import Venue

__all__ = [
    "Connection",
    "Depth",
    "Event",
    "Fault",
    "Market",
    "Plant",
    "Refusal",
    "Reply",
    "SimSettings",
    "State",
    "Trade",
    "Venue",
]
