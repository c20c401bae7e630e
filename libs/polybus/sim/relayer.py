"""The relayer, which sends a wallet's transactions to the chain. `relayer_api` checks their keys and signatures."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from polybus.runtime.config.sim import SimSettings
from polybus.sim.catalogue import digest
from polybus.sim.chain import Reverted, SimCall, SimChain
from polybus.sim.faults import Faults
from polybus.sim.timeline import Timeline
from polybus.sim.wallets import Json, OrderRefused, SimWallet

VALID_SECS = 600
MAX_SKEW_SECS = 30
SUBMISSIONS_PER_MINUTE = 25
MINUTE_MS = 60_000
BUSY = "wallet busy: it has an active action"

State = Literal["STATE_NEW", "STATE_EXECUTED", "STATE_CONFIRMED", "STATE_FAILED", "STATE_INVALID"]


@dataclass(eq=False)
class SimTransaction:
    id: str
    wallet: SimWallet
    calls: tuple[SimCall, ...]
    nonce: int
    deadline_s: int
    by_hand: bool = False
    state: State = "STATE_NEW"
    hash: str = ""
    error: str | None = None


class SimRelayer:
    """It has no idempotency: the same calls under the next nonce are another transaction.

    Only a transaction that executes uses up its nonce. Whatever is refused raises `OrderRefused`.
    """

    def __init__(
        self, settings: SimSettings, timeline: Timeline, chain: SimChain, faults: Faults, provocations: Counter[str]
    ) -> None:
        self._settings, self._timeline, self._chain = settings, timeline, chain
        self._faults, self._provocations = faults, provocations
        self._numbers = itertools.count(1)
        self._nonces: Counter[SimWallet] = Counter()
        self._recent_ms: defaultdict[SimWallet, deque[float]] = defaultdict(deque)

        self.transactions: dict[str, SimTransaction] = {}
        self.in_flight: dict[SimWallet, SimTransaction] = {}
        self.submissions: Counter[tuple[SimWallet, int, tuple[SimCall, ...]]] = Counter()
        """How often these calls were submitted under this nonce, whatever came of it."""

    def nonce(self, wallet: SimWallet) -> int:
        """The nonce that the wallet's next transaction needs."""
        return self._nonces[wallet]

    def submit(
        self, wallet: SimWallet, calls: Sequence[SimCall], nonce: int | None = None, deadline_s: int | None = None
    ) -> SimTransaction:
        """Accept a transaction, and mine it later. By default it has the next nonce, and is valid for 600 s."""
        now_s = self._timeline.ms // 1000
        nonce = self.nonce(wallet) if nonce is None else nonce
        deadline_s = now_s + VALID_SECS if deadline_s is None else deadline_s
        self.submissions[wallet, nonce, tuple(calls)] += 1
        self._check_rate(wallet)
        if self._faults.trigger_variant("relayer_error", ["server_error"]):
            raise OrderRefused(500, "internal server error")
        if wallet in self.in_flight or self._faults.trigger_variant("relayer_error", ["busy"]):
            raise OrderRefused(400, BUSY)
        if nonce != self.nonce(wallet):
            raise OrderRefused(400, f"batch nonce {nonce} does not match on-chain nonce {self.nonce(wallet)}")
        if not now_s < deadline_s <= now_s + VALID_SECS + MAX_SKEW_SECS:
            raise OrderRefused(400, "invalid deadline")
        transaction = SimTransaction(self._new_id(), wallet, tuple(calls), nonce, deadline_s)
        self.transactions[transaction.id] = self.in_flight[wallet] = transaction
        self._schedule(transaction)
        return transaction

    def execute_by_hand(self, wallet: SimWallet, call: SimCall) -> SimTransaction:
        """The owner uses the website, which takes a nonce too. It is mined at once, and meets no relayer fault."""
        if wallet in self.in_flight:
            raise OrderRefused(400, BUSY)
        deadline_s = self._timeline.ms // 1000 + VALID_SECS
        transaction = SimTransaction(self._new_id(), wallet, (call,), self.nonce(wallet), deadline_s, by_hand=True)
        self.transactions[transaction.id] = transaction
        self.submissions[wallet, transaction.nonce, transaction.calls] += 1
        self._mine(transaction)
        return transaction

    # Reads

    def accepted_row(self, transaction: SimTransaction) -> Json:
        """The reply to `/submit`."""
        return self._served({"transactionID": transaction.id, "transactionHash": "", "state": transaction.state})

    def status_row(self, name: str) -> Json:
        """`/v1/account/transactions/{id}`."""
        if (transaction := self.transactions.get(name)) is None:
            raise OrderRefused(404, "transaction not found")
        row = {"transaction_id": name, "transaction_hash": transaction.hash, "state": transaction.state}
        return self._served(row | {"error_msg": transaction.error})

    def json(self, transaction: SimTransaction) -> Json:
        """The truth about a transaction."""
        return {
            "id": transaction.id,
            "calls": [call._asdict() for call in transaction.calls],
            "nonce": transaction.nonce,
            "by_hand": transaction.by_hand,
            "state": transaction.state,
            "hash": transaction.hash,
            "error": transaction.error,
            "submitted": self.submissions[transaction.wallet, transaction.nonce, transaction.calls],
            "executed": int(transaction.state == "STATE_CONFIRMED"),
        }

    def _served(self, row: Json) -> Json:
        active = self._faults.trigger("relayer_row")
        if active is None:
            return row
        if active.fault.variant == "unknown_state":
            return row | {"state": "STATE_QUEUED"}
        if active.fault.variant == "new_fields":
            return row | {"gas_sponsor": {"tier": 1}}
        return {name: value if name in ("transactionID", "transaction_id") else "" for name, value in row.items()}

    # From acceptance to the chain

    def _check_rate(self, wallet: SimWallet) -> None:
        recent, now = self._recent_ms[wallet], self._timeline.now
        while recent and recent[0] <= now - MINUTE_MS:
            recent.popleft()
        if len(recent) >= SUBMISSIONS_PER_MINUTE:
            self._provocations["relayer_rate"] += 1
            wait_secs = int(recent[0] + MINUTE_MS - now) // 1000 + 1
            raise OrderRefused(429, "Too Many Requests", retry_after_seconds=wait_secs)
        if self._faults.trigger_variant("relayer_error", ["rate_limited"]):
            raise OrderRefused(429, "Too Many Requests", retry_after_seconds=1)
        recent.append(now)

    def _schedule(self, transaction: SimTransaction) -> None:
        late, failing = self._faults.trigger("late_transaction"), self._faults.trigger("fail_transaction")
        delay_ms = self._settings.mining_ms + (late.fault.ms if late else 0)

        def broadcast() -> None:
            transaction.state = "STATE_EXECUTED"

        def finish() -> None:
            del self.in_flight[transaction.wallet]
            if failing is None:
                self._mine(transaction)
            else:
                transaction.state = "STATE_INVALID" if failing.fault.variant == "invalid" else "STATE_FAILED"
                transaction.error = "simulated failure"

        self._timeline.after(delay_ms / 2, broadcast)
        self._timeline.after(delay_ms, finish)

    def _mine(self, transaction: SimTransaction) -> None:
        try:
            if self._timeline.ms // 1000 > transaction.deadline_s:
                raise Reverted("the deadline has passed")
            transaction.hash = self._chain.execute(transaction.wallet, transaction.calls)
        except Reverted as reason:
            transaction.state, transaction.error = "STATE_FAILED", f"execution reverted: {reason}"
        else:
            transaction.state = "STATE_CONFIRMED"
            self._nonces[transaction.wallet] += 1

    def _new_id(self) -> str:
        return digest(self._settings.seed, "relayer", next(self._numbers))[:32]
