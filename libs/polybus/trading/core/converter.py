"""Takes merges and splits, decides when winnings are redeemed, and has each transaction sent at most once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import partial
from typing import Final, Literal

from polybus.book import spell
from polybus.book.money import LOT, MICRO, ZERO, plain, round_down, total
from polybus.exchange.executor import Refusal
from polybus.exchange.transactions import Step, Transaction, TransactionChanged, TransactionSender
from polybus.runtime.pacing import NEVER
from polybus.trading.core import entries
from polybus.trading.core.blocks import SendingChecks, halts
from polybus.trading.core.context import TradingContext
from polybus.trading.core.ledger import Ledger
from polybus.trading.core.limits import LimitChecks
from polybus.trading.core.redemption import RedemptionPolicy
from polybus.trading.core.retired_ids import digest
from polybus.trading.core.rules import checked_number
from polybus.trading.core.sending import TIMED_OUT
from polybus.trading.core.state import ConversionRecord
from polybus.trading.journal import Journal
from polybus.wire.accounts import Conversion, ConversionKind, Convert
from polybus.wire.errors import BAD_REQUEST, RequestError
from polybus.wire.market import Market

RELAYER_UNAVAILABLE: Final = "relayer_unavailable"
MIN_SIZE: Final = Decimal("0.05")
"""The balances could not show a smaller merge or split apart from the venue's rounding."""
MAX_OPEN: Final = 50
"""For one account."""
MAX_STEPS: Final = 20
"""The most markets in one transaction."""
WAIT_US: Final = 60_000_000
"""How long a merge or a split waits for its turn."""
SEND_WITHIN_US: Final = 15_000_000
"""From a transaction's entry in the journal to its write. The SDK reads from several hosts in between."""


class Converter:
    def __init__(
        self,
        journal: Journal[Ledger],
        context: TradingContext,
        checks: SendingChecks,
        limits: LimitChecks,
        sender: TransactionSender,
        redemption: RedemptionPolicy,
    ) -> None:
        self._journal, self._ledger, self._state = journal, journal.ledger, journal.ledger.state
        self._context, self._checks, self._limits, self._sender = context, checks, limits, sender
        self.redemption = redemption
        self._unsent: dict[str, tuple[int, int]] = {}  # the length of the write queue with its entry, and its deadline
        self.on_end: Callable[[Conversion], None] = lambda conversion: None

    @property
    def due_us(self) -> int:
        """A sender that makes transactions wait has a wallet, and its engine is advanced at every tick."""
        return min((send_by_us + 1 for _, send_by_us in self._unsent.values()), default=NEVER)

    def take_over(self) -> None:
        for name, transaction in list(self._state.transactions.items()):
            self._sender.adopt(name, transaction.venue_id)

    def repeat_of(self, kind: ConversionKind, request: Convert) -> Conversion | None:
        """The conversion that this request has already made."""
        kept = self._ledger.conversions.find(name := f"{request.account}/{request.client_id}")
        if kept and kept.digest == _digest_of(kind, request):
            return kept.conversion
        if kept or self._ledger.conversions.is_retired(name):
            raise RequestError(
                "duplicate_id", f"the client_id {request.client_id} has been used for another conversion"
            )
        return None

    def convert(self, kind: Literal["merge", "split"], request: Convert, record: Market) -> Conversion:
        if repeat := self.repeat_of(kind, request):
            return repeat
        account, now_us = request.account, self._context.now_us()
        if request.send_by_us and now_us > request.send_by_us:
            raise RequestError(TIMED_OUT, f"send_by_us passed {(now_us - request.send_by_us) // 1000} ms ago")
        if request.source not in (None, record.source):
            raise RequestError("wrong_source", f"the market's source is {record.source}, and not {request.source}")
        if len(record.outcomes) != 2:
            raise RequestError(BAD_REQUEST, f"{record.slug} does not have two outcomes")
        if record.final_payouts() is not None:
            raise RequestError("market_closed", f"{record.slug} has resolved, and its shares are paid by themselves")
        if len(self._ledger.conversions.open(account)) >= MAX_OPEN:
            raise RequestError("too_many_conversions", f"an account may have {MAX_OPEN} under way")
        if refusal := self._checks.halt_refusal(account) or self.refusal(record.source):
            raise refusal.error()
        size = self._size_of_merge(request, record) if kind == "merge" else self._size_of_split(request, record)
        cash = size if kind == "merge" else -size
        return self._ask(account, request.client_id, kind, record, size, cash, _digest_of(kind, request)).conversion

    def refusal(self, source: str | None = None) -> Refusal | None:
        """Why no account can convert anything now."""
        if not self._context.conditions().can_store:
            return Refusal("ledger_unavailable", "the journal cannot be stored")
        if why := self._sender.refusal(source):
            return Refusal(RELAYER_UNAVAILABLE, why)
        if unknown := next((each for each in self._ledger.conversions.open() if each.state == "unknown"), None):
            return Refusal("unknown_transaction", describe_unknown(unknown))
        return None

    def advance(self) -> None:
        if not (self._state.conversions or self._state.wallet):
            return
        for kept in list(self._waiting()):
            if refusal := self._waiting_refusal(kept):
                self.withdraw(kept, refusal)
        while not self._unsent and self._sender.is_ready():
            batch = self._redemptions() or self._next_batch()
            if not batch:
                break
            self._begin(batch)
        for name in list(self._unsent):
            self._send(name)

    def withdraw(self, kept: ConversionRecord, refusal: Refusal) -> None:
        self._journal.append(entries.ConversionWithdrawn(kept.conversion.id, *refusal, self._context.now_us()))
        self.on_end(kept.conversion)

    def market_resolved(self, market: str) -> None:
        for kept in [kept for kept in self._waiting() if kept.conversion.market == market]:
            self.withdraw(kept, Refusal("market_closed", "the market resolved before it was sent"))

    def report(self, change: TransactionChanged) -> None:
        if (transaction := self._state.transactions.get(change.id)) is None:
            return
        members = [self._state.conversions[name] for name in transaction.conversions]
        if change.state == members[0].conversion.state and change.venue_id in (None, transaction.venue_id):
            return
        self._journal.append(entries.TransactionReported(change, self._context.now_us()))
        if change.id not in self._state.transactions:
            self._unsent.pop(change.id, None)
            self._sender.forget(change.id)
            for kept in members:
                self.on_end(kept.conversion)

    def _size_of_merge(self, request: Convert, record: Market) -> Decimal:
        free = min(self._limits.free_shares(request.account, record, token) for token in record.tokens)
        size = free if request.size is None else round_down(checked_number("size", request.size), MICRO)
        if request.size is not None and size < MIN_SIZE:
            raise RequestError(BAD_REQUEST, f"a merge needs a size of at least {MIN_SIZE}")
        if not MIN_SIZE <= size <= free:
            detail = f"the account has {spell(free)} confirmed pairs that no order is selling and no merge is taking"
            raise RequestError("not_enough_shares", detail)
        return size

    def _size_of_split(self, request: Convert, record: Market) -> Decimal:
        if request.size is None or (size := round_down(checked_number("size", request.size), LOT)) < MIN_SIZE:
            raise RequestError(BAD_REQUEST, f"a split needs a size of at least {MIN_SIZE}")
        if refusal := self._limits.split_refusal(request.account, record, size):
            raise refusal.error()
        return size

    def _ask(
        self,
        account: str,
        client_id: str,
        kind: ConversionKind,
        record: Market,
        size: Decimal,
        cash: Decimal,
        request_digest: str = "",
    ) -> ConversionRecord:
        now_us = self._context.now_us()
        conversion = Conversion(
            account=account,
            client_id=client_id,
            mode=self._state.mode,
            source=record.source,
            kind=kind,
            market=record.market,
            slug=record.slug,
            size=plain(size),
            cash=plain(cash),
            created_us=now_us,
            updated_us=now_us,
        )
        self._journal.append(entries.ConversionAsked(conversion, record, request_digest))
        return self._state.conversions[conversion.id]

    def _waiting(self) -> Iterator[ConversionRecord]:
        return (kept for kept in self._state.conversions.values() if kept.transaction is None)

    def _waiting_refusal(self, kept: ConversionRecord) -> Refusal | None:
        conversion = kept.conversion
        if self._context.now_us() > conversion.created_us + WAIT_US:
            return Refusal(TIMED_OUT, "an earlier transaction was still under way, or the relayer took none")
        if kept.record and conversion.kind == "merge":
            position = self._ledger.position(conversion.account, kept.record)
            if any(token not in position.lots or position.unmerged(token) < 0 for token in kept.record.tokens):
                return Refusal("not_enough_shares", "its shares have left the wallet")
        return self._checks.halt_refusal(conversion.account)

    def _next_batch(self) -> list[ConversionRecord]:
        """The oldest that waits. A merge takes the other merges along."""
        waiting = list(self._waiting())
        if not waiting or self.refusal():
            return []
        if waiting[0].conversion.kind != "merge":
            return waiting[:1]
        return [kept for kept in waiting if kept.conversion.kind == "merge"][:MAX_STEPS]

    def _redemptions(self) -> list[ConversionRecord]:
        is_halted = any(halts(self._state))
        markets = self.redemption.markets(self._context.now_us(), is_halted=is_halted)[:MAX_STEPS]
        if not markets or self.refusal():
            return []
        batch = []
        for name, account in self._state.accounts.items():
            for winnings in filter(None, map(account.winnings.get, markets)):
                size, client_id = total(winnings.shares.values()), own_id("redeem", account.seq)
                batch.append(self._ask(name, client_id, "redeem", winnings.record, size, winnings.cash))
        return batch

    def _begin(self, batch: Sequence[ConversionRecord]) -> None:
        send_by_us = self._context.now_us() + SEND_WITHIN_US
        expires_us = send_by_us + int(self._sender.valid_secs * 1e6)
        names = [kept.conversion.id for kept in batch]
        self._journal.append(entries.TransactionBegun(names[0], names, expires_us))
        self._unsent[names[0]] = self._journal.queue.length, send_by_us

    def _send(self, name: str) -> None:
        length, send_by_us = self._unsent[name]
        members = [self._state.conversions[each] for each in self._state.transactions[name].conversions]
        if refusal := self._last_refusal(members, send_by_us):
            self.report(TransactionChanged(name, "failed", reason=refusal.code, detail=refusal.detail))
        elif self._journal.queue.stored >= length and self._context.leads():
            del self._unsent[name]
            self._sender.send(_transaction(name, members), partial(self._may_send, members, send_by_us))

    def _may_send(self, members: Sequence[ConversionRecord], send_by_us: int) -> bool:
        return self._context.leads() and self._last_refusal(members, send_by_us) is None

    def _last_refusal(self, members: Sequence[ConversionRecord], send_by_us: int) -> Refusal | None:
        """An operator may ask for a redemption during a halt."""
        if self._context.now_us() > send_by_us:
            return Refusal(TIMED_OUT, "it was not sent in time")
        accounts = (kept.conversion.account for kept in members if kept.conversion.kind != "redeem")
        return next(filter(None, map(self._checks.halt_refusal, accounts)), None)


def own_id(word: str, seq: int) -> str:
    """For a conversion that no bot asked for. No bot's `client_id` can have a #."""
    return f"{word}#{seq + 1}"


def describe_unknown(conversion: Conversion) -> str:
    what = f"{conversion.kind} {conversion.id} in {conversion.slug}"
    return f"it is not known what became of {what} (it ends once the wallet shows it, or its signature has expired)"


def _transaction(name: str, members: Sequence[ConversionRecord]) -> Transaction:
    """Several accounts' conversions in one market are one step."""
    records = {kept.conversion.market: kept.record for kept in members if kept.record}
    sizes = defaultdict[str, Decimal](lambda: ZERO)
    for kept in members:
        sizes[kept.conversion.market] += ZERO if kept.conversion.kind == "redeem" else kept.conversion.size
    return Transaction(
        name, members[0].conversion.kind, [Step(each, sizes[market]) for market, each in records.items()]
    )


def _digest_of(kind: ConversionKind, request: Convert) -> str:
    """A retry may spell the size in another way."""
    size = None if request.size is None else checked_number("size", request.size).normalize()
    return digest(f"{kind} {request.market} {size}".encode()).hex()
