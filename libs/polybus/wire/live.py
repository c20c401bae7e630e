"""What only live trading has: the wallet at the venue, and an operator's settling of an unknown order."""

from decimal import Decimal
from typing import Final

from msgspec import Struct

from polybus.wire.accounts import AccountName, Block, ClientId, Conversion, Order
from polybus.wire.subjects import PREFIX

GET_WALLET: Final = f"{PREFIX}.get.wallet"
SETTLE: Final = f"{PREFIX}.ctl.settle"
RECONCILE: Final = f"{PREFIX}.ctl.reconcile"
REDEEM: Final = f"{PREFIX}.ctl.redeem"


class SettleOrder(Struct, forbid_unknown_fields=True, kw_only=True):
    """Ends an `unknown` order with the fills that are known. The reply is the `Order`."""

    account: AccountName
    client_id: ClientId


class Redeemable(Struct, frozen=True, kw_only=True):
    slug: str
    outcome: str
    size: Decimal
    value: Decimal


class Wallet(Struct, kw_only=True, tag="wallet"):
    """The wallet that all live accounts share, as the venue last reported it."""

    address: str
    venue: str
    """The host that orders go to."""
    simulated: bool
    cash: Decimal | None
    redeemable: list[Redeemable] | None
    """Winning shares, as the venue lists them. Null until they have been read."""
    refusal: str | None
    """Why no order can be sent now."""
    unknown: list[Order] = []
    """The orders whose fate is not known. Each blocks its market."""
    free: Decimal | None = None
    """The cash that no open order or unconfirmed purchase needs."""
    due: Decimal = Decimal(0)
    """The accounts' winnings that have not been redeemed yet."""
    conversions: list[Conversion] = []
    """The open ones."""
    conversion_refusal: str | None = None
    """Why nothing can be merged, split or redeemed now."""


class Redemptions(Struct, kw_only=True, tag="redemptions"):
    """The reply to `redeem`, once its transactions have ended or a minute has passed."""

    conversions: list[Conversion]
    due: Decimal
    """What is still to be redeemed."""


class ReconcileRequest(Struct, forbid_unknown_fields=True, kw_only=True):
    """Reads the wallet afresh, and compares it with the ledger. The reply is a `Reconciliation`."""

    accept: bool = False
    """Book the wallet's figures."""


class Difference(Struct, frozen=True, kw_only=True):
    """In the wallet's cash, or in its shares of one `token`."""

    token: str | None = None
    slug: str | None = None
    outcome: str | None = None
    ledger: Decimal
    wallet: Decimal


class Reconciliation(Struct, kw_only=True, tag="reconciliation"):
    differences: list[Difference]
    accepted: bool
    """The differences have been booked."""
    blocks: list[Block]
    """What still refuses live orders."""
