"""Live trading in the trader: the session with the venue, its guards, and one executor for each term."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

import msgspec
from redis import RedisError
from redis.asyncio import Redis

from polybus.exchange.executor import Executor, InheritedOrder, LastCheck, Placement, Refusal, Reporter
from polybus.exchange.protocol import load_exchange
from polybus.exchange.trading import LiveExecutor, TradingExchange, TradingSession
from polybus.exchange.transactions import TransactionSender
from polybus.runtime.config import ConfigError
from polybus.runtime.log import Log
from polybus.runtime.messages import reports
from polybus.runtime.service.runner import Service
from polybus.trader.guards import NEEDED, VenueAgreement, nats_fault, redis_fault
from polybus.trading.core.entries import WalletChosen
from polybus.trading.core.ledger import Ledger
from polybus.trading.journal import Journal
from polybus.wire.accounts import Block, Order
from polybus.wire.live import Wallet
from polybus.wire.market import Market

CHECK_SECS = 1.0
log = Log(__name__)


def choose_wallet(journal: Journal[Ledger], venue: str, address: str) -> None:
    """A rehearsal's results never become a real account's, nor one wallet's shares and orders another's."""
    known, accounts = journal.ledger.state.wallet, journal.ledger.state.accounts.values()
    if known and accounts and known.venue != venue:
        raise ConfigError(
            f"the journal's live accounts traded at {known.venue}. Use another Redis or data_dir for {venue}"
        )
    if known and known.address != address and any(account.events for account in accounts):
        raise ConfigError(f"live.key_file: the journal has live orders or positions in another wallet, {known.address}")
    if known is None or (known.venue, known.address) != (venue, address):
        journal.append(WalletChosen(venue, address))


class _GuardedTransactions:
    """The adapter's sender of transactions, which refuses them whenever the cluster's guards refuse orders."""

    def __init__(self, sender: TransactionSender, cluster_block: Callable[[], Block | None]) -> None:
        self._sender, self._cluster_block = sender, cluster_block
        self.valid_secs, self.is_ready, self.send = sender.valid_secs, sender.is_ready, sender.send
        self.adopt, self.forget, self.read_splits = sender.adopt, sender.forget, sender.read_splits

    def refusal(self, source: str | None = None) -> str | None:
        block = self._cluster_block()
        return self._sender.refusal(source) or (str(block) if block else None)


class LiveVenue:
    """It is the live engine's `Executor`: the adapter's, behind the guards on the cluster."""

    def __init__(self, service: Service, redis: Redis) -> None:
        self._service, self._redis, self._settings = service, redis, service.settings
        self._agreement = VenueAgreement(self._settings.exchange_config.connections.venue)
        self._session: TradingSession
        self._executor: LiveExecutor
        self._term: asyncio.Task[None] | None = None
        self._fault: str | None = None
        self._nats_fault: str | None = None
        self._checked_connection = -1
        self.max_batch: int | None = None
        self.shows_in_book = True
        self.transactions: TransactionSender
        self.oddities: Mapping[str, int] = {}

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Raises `ConfigError` if real orders would not be safe. Waits for servers that do not answer yet."""
        exchange = load_exchange(self._settings.exchange)
        if not isinstance(exchange, TradingExchange):
            raise ConfigError(f"live.enabled: {self._settings.exchange} cannot send orders")
        self._service.not_ready = lambda: "checking NATS and Redis, and logging in to the venue"
        while not await self._check_servers():  # noqa: ASYNC110
            await asyncio.sleep(CHECK_SECS / 4)
        if self._fault:
            raise ConfigError(f"live.enabled: {self._fault}. See docs/guides/going-live.md")
        for name in NEEDED:
            self._service.bus.subscribe(f"{reports.SUBJECT}.{name}", self._on_report)
        self._service.every(CHECK_SECS, self._check_again)
        async with exchange.trading_session(self._settings) as self._session:
            live = self._settings.live
            log.warning("live trading is on", accounts=live.accounts, strategies=live.strategies)
            try:
                yield
            finally:
                self.end_term()

    def begin_term(self, journal: Journal[Ledger], report: Reporter) -> Executor:
        self.end_term()
        self._executor = self._session.executor(report)
        self.max_batch, self.oddities = self._executor.max_batch, self._executor.oddities
        self.transactions = _GuardedTransactions(self._executor.transactions, self._cluster_block)
        wallet = self._executor.wallet()
        choose_wallet(journal, wallet.venue, wallet.address)
        self._term = self._service.spawn(self._executor.run())
        return self

    def end_term(self) -> None:
        """Its heartbeats end too, so the venue cancels our orders unless another leader takes over."""
        if self._term:
            self._executor.stop()
            self._term.cancel()
            self._term = None

    def wallet(self) -> Wallet:
        wallet = self._executor.wallet()
        wallet.refusal = next(map(str, self.blocks()), None)
        return wallet

    def end_unknown(self, order: Order) -> None:
        self._executor.end_unknown(order)

    def refusal(self, batch: Sequence[Placement]) -> Refusal | None:
        block = self._cluster_block()
        return Refusal(block.code, str(block)) if block else self._executor.refusal(batch)

    def blocks(self) -> list[Block]:
        return [*filter(None, [self._cluster_block()]), *self._executor.blocks()]

    def prepare(self, order: Order, record: Market) -> bool:
        return self._executor.prepare(order, record)

    def submit(self, batch: Sequence[Placement], last_check: LastCheck) -> None:
        self._executor.submit(batch, last_check)

    def cancel(self, orders: Sequence[Order]) -> None:
        self._executor.cancel(orders)

    def adopt(self, orders: Sequence[InheritedOrder]) -> None:
        self._executor.adopt(orders)

    def read_wallet(self, tokens: Sequence[str], *, at_once: bool) -> None:
        self._executor.read_wallet(tokens, at_once=at_once)

    def _cluster_block(self) -> Block | None:
        if self._checked_connection != self._service.bus.connections:
            cause, remedy = "NATS has not been checked since we reconnected", "it is checked every second"
        elif self._fault:
            cause, remedy = self._fault, "it ends once that is corrected; `polybus doctor --trading` checks it"
        elif stranger := self._agreement.refusal(self._service.clock.now()):
            cause, remedy = stranger, "it ends once all services report the same hosts; see `polybus status`"
        else:
            return None
        return Block(mode="live", code="venue_unavailable", cause=cause, remedy=remedy)

    def _on_report(self, subject: str, payload: bytes, reply: str) -> None:
        self._agreement.hear(msgspec.json.decode(payload, type=reports.Report), self._service.clock.now())

    async def _check_servers(self) -> bool:
        """Whether both answered."""
        bus = self._service.bus
        try:
            if (connection := bus.connections) != self._checked_connection:
                self._nats_fault, self._checked_connection = await nats_fault(self._settings), connection
            self._fault = self._nats_fault or await redis_fault(self._settings, self._redis)
        except (RedisError, OSError) as error:
            log.sparingly("cannot check NATS and Redis for live trading", cause=str(error))
            return False
        return True

    async def _check_again(self) -> None:
        """Either may come back with another configuration."""
        await self._check_servers()
