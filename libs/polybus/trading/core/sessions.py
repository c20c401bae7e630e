"""When each connection that has orders counts as silent."""

from polybus.runtime.pacing import NEVER
from polybus.trading.core.ledger import Ledger
from polybus.trading.core.state import OrderRecord
from polybus.wire.accounts import Session


class Sessions:
    def __init__(self, ledger: Ledger, now_us: int) -> None:
        """After a take-over, every session has its whole time to be heard again."""
        self._ledger = ledger
        self.can_fall_silent = True
        """False where the bot runs in this process, and sends no heartbeats."""
        self._silent_at_us: dict[tuple[str, str | None], int] = {}
        for kept in ledger.state.open.values():
            self.heard(kept.order.account, kept.session, now_us)

    @property
    def due_us(self) -> int:
        return min(self._silent_at_us.values(), default=NEVER)

    def heard(self, account: str, session: Session | None, now_us: int) -> None:
        key = account, _id_of(session)
        secs = session.cancel_after_secs if session else self._ledger.state.accounts[account].cancel_after_secs
        if secs is None or not self.can_fall_silent or not self._ledger.open_orders(account):
            self._silent_at_us.pop(key, None)
        else:
            self._silent_at_us[key] = now_us + int(secs * 1e6)

    def orders_of(self, account: str, session: Session | None) -> list[OrderRecord]:
        return self._orders_of(account, _id_of(session))

    def take_silent(self, now_us: int) -> list[OrderRecord]:
        """The orders of one session that has fallen silent. Any other stays due."""
        for key, at_us in self._silent_at_us.items():
            if at_us <= now_us:
                del self._silent_at_us[key]
                return self._orders_of(*key)
        return []

    def _orders_of(self, account: str, session_id: str | None) -> list[OrderRecord]:
        return [kept for kept in self._ledger.open_orders(account).values() if _id_of(kept.session) == session_id]


def _id_of(session: Session | None) -> str | None:
    return session.id if session else None
