"""Whether the venue would take an order now: its restrictions, the heartbeat, the user channel and the rate limit."""

from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from polybus.polymarket.trading.messages import CheckRegion, Failed, Heartbeat, Restriction
from polybus.runtime.pacing import Backoff, TokenBucket
from polybus.wire.accounts import Order

HEARTBEAT_SECS: Final = 3
HEARTBEAT_LASTS_SECS: Final = 7
"""The venue cancels our orders 10 s after a heartbeat. One that it gets later than that would rest unprotected."""
RETRY_SECS: Final = 0.5
REGION_SECS: Final = 5
MAX_PAUSE_SECS: Final = 300
# A little under the venue's lowest tier, since requests do not arrive as evenly as they leave.
ORDERS_PER_SEC: Final = 36
MAX_BATCH: Final = 50
_PAUSES: Final[dict[Restriction, Backoff]] = {
    "restarting": Backoff(2, 8),
    "post_only": Backoff(5, 10),
    "cancel_only": Backoff(5, 10),
    "disabled": Backoff(5, 10),
    "rate_limited": Backoff(1, 4),
    "unauthorised": Backoff(10, 10),
}


class Obstacle(NamedTuple):
    cause: str
    remedy: str
    stops_resting: bool = True
    stops_immediate: bool = True
    stops_post_only: bool = True

    def stops(self, order: Order) -> bool:
        if order.time_in_force in ("FOK", "FAK"):
            return self.stops_immediate
        return self.stops_post_only if order.post_only else self.stops_resting


class _Pause(NamedTuple):
    until: float
    text: str
    times: int
    """In a row."""


class Availability:
    def __init__(self, reconcile_secs: float, now: float) -> None:
        self.order_limit = TokenBucket(ORDERS_PER_SEC, MAX_BATCH)
        self.connected_at: float | None = None
        """Of the user channel. None while it is not connected."""
        self.reconciled_at: float | None = None
        """When the last successful read of orders and trades began."""
        self.wrong_hash: str | None = None
        self._reconcile_secs = reconcile_secs
        self._pauses: dict[Restriction, _Pause] = {}
        self._region_refusal: str | None = None
        self._heartbeat_taken_at: float | None = None
        # Each is None while its request is under way, or not needed.
        self._heartbeat_due_at: float | None = now
        self._region_due_at: float | None = None

    def obstacles(self, now: float) -> Iterator[Obstacle]:
        for restriction, pause in self._pauses.items():
            if now < pause.until:
                remedy = "orders are tried again after a pause"
                yield Obstacle(f"the venue said: {pause.text}", remedy, stops_post_only=restriction != "post_only")
        if self._region_refusal:
            remedy = f"it ends once the venue allows the region, which is checked every {REGION_SECS} s"
            yield Obstacle(f"the venue said: {self._region_refusal}", remedy)
        if self.wrong_hash:
            yield Obstacle(
                self.wrong_hash, "an order whose reply is lost could not be found; upgrade and restart polybus"
            )
        if self.connected_at is None:
            yield Obstacle("the venue's user channel is not connected", "it is being dialled again")
        elif not self._is_reconciled(self.connected_at, now):
            remedy = "it ends with the next read; `polybus doctor --trading` checks the venue"
            yield Obstacle("the account has not been reconciled with the venue", remedy)
        if self._heartbeat_taken_at is None or now > self._heartbeat_taken_at + HEARTBEAT_LASTS_SECS:
            state = "has not yet taken" if self._heartbeat_taken_at is None else "has stopped taking"
            cause = f"the venue {state} our heartbeat, so a resting order would outlive the trader"
            yield Obstacle(cause, "it ends with the next heartbeat that succeeds", stops_immediate=False)

    def refusal(self, orders: Sequence[Order], now: float) -> str | None:
        for obstacle in self.obstacles(now):
            if any(map(obstacle.stops, orders)):
                return f"{obstacle.cause} ({obstacle.remedy})"
        if not self.order_limit.allows(now, len(orders)):
            return "the venue's limit of orders a second is used up"
        return None

    def due(self, now: float) -> Iterator[Heartbeat | CheckRegion]:
        if self._heartbeat_due_at is not None and now >= self._heartbeat_due_at:
            self._heartbeat_due_at = None
            yield Heartbeat(now)
        if self._region_due_at is not None and now >= self._region_due_at:
            self._region_due_at = None
            yield CheckRegion()

    def heartbeat_sent(self, request: Heartbeat, failure: Failed | None, now: float) -> None:
        self._heartbeat_due_at = now + RETRY_SECS if failure else request.sent + HEARTBEAT_SECS
        if failure is None:
            self._heartbeat_taken_at = request.sent

    def region_checked(self, is_allowed: bool | Failed, now: float) -> None:
        if is_allowed is True:
            self._region_refusal = None
        else:
            self._region_due_at = now + REGION_SECS

    def obey(self, failure: Failed, now: float) -> None:
        """Pause for a restriction, and for longer each time that it is met again right after its pause."""
        if failure.restriction == "region":
            if self._region_refusal is None:
                self._region_refusal, self._region_due_at = failure.text, now + REGION_SECS
        elif failure.restriction:
            backoff, last = _PAUSES[failure.restriction], self._pauses.get(failure.restriction)
            times = 1
            if last and now < last.until + backoff.most:
                times = last.times + (now >= last.until)
            secs = min(failure.retry_after or backoff.wait(times), MAX_PAUSE_SECS)
            self._pauses[failure.restriction] = _Pause(now + secs, failure.text, times)

    def _is_reconciled(self, connected_at: float, now: float) -> bool:
        if self.reconciled_at is None or self.reconciled_at < connected_at:
            return False
        return now - self.reconciled_at <= 3 * self._reconcile_secs + 10
