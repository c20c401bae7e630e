"""A simulated Polymarket: the market channel, CLOB REST and Gamma, with known true books and faults on demand.

`Venue` is the whole simulation, without I/O or a clock. `polybus.sim.server.serve` puts one on a port.
Nothing here shares code with the adapter or the books that it is used to check.
"""

from polybus.runtime.config.sim import SimSettings
from polybus.sim.channel import Refusal
from polybus.sim.connection import Connection
from polybus.sim.faults import Fault
from polybus.sim.venue import Venue

__all__ = ["Connection", "Fault", "Refusal", "SimSettings", "Venue"]
