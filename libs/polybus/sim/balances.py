"""What the venue believes of a wallet: its cached balances, and its allowances."""

import itertools
import random
from collections import defaultdict
from decimal import Decimal

from polybus.runtime.config.sim import SimSettings
from polybus.sim.catalogue import SimMarket
from polybus.sim.faults import Faults
from polybus.sim.timeline import Timeline
from polybus.sim.wallets import ZERO, Json, SimWallet, UserOrder

STANDARD_EXCHANGE = "0xE111180000d2663C0091e4f400237545B87B996B"
NEG_RISK_EXCHANGE = "0xe2222d279d744050d28e00520010520000310F59"
V2_EXCHANGE = "0xe3333700cA9d93003F00f0F71f8515005F6c00Aa"
NEG_RISK_ADAPTER = "0xd91E80cF2E7be2e162c6513ceD06f1dD0dA35296"
COLLATERAL_ADAPTER = "0xAdA100Db00Ca00073811820692005400218FcE1f"
NEG_RISK_COLLATERAL_ADAPTER = "0xadA2005600Dec949baf300f4C6120000bDB6eAab"
V2_ROUTER = "0x12121212006e4CD160D18e3f00711DA5c3372600"
CONVERTERS = (COLLATERAL_ADAPTER, NEG_RISK_COLLATERAL_ADAPTER, V2_ROUTER)
"""The contracts that split, merge and redeem."""
SPENDERS = (STANDARD_EXCHANGE, NEG_RISK_EXCHANGE, V2_EXCHANGE, NEG_RISK_ADAPTER)
UNLIMITED = 2**256 - 1
MILLION = 10**6
TRADE_LAG_MS = (50, 500)
"""From a trade's confirmation until the cache has it."""

Asset = tuple[SimWallet, str | None]
"""A wallet's shares of a token, or with None its cash."""


def converter_of(market: SimMarket) -> str:
    if market.version == "v2":
        return V2_ROUTER
    return NEG_RISK_COLLATERAL_ADAPTER if market.neg_risk else COLLATERAL_ADAPTER


class Balances:
    """The cached figure is the wallet's, less the changes that the cache has not seen. Without `quirks` it sees all."""

    def __init__(self, settings: SimSettings, timeline: Timeline, faults: Faults) -> None:
        self._quirks, self._timeline, self._faults = settings.quirks, timeline, faults
        self._random = random.Random(f"balances {settings.seed}")
        self._numbers = itertools.count()
        self._unseen: defaultdict[Asset, dict[int, Decimal]] = defaultdict(dict)
        self._at_last_refresh: dict[Asset, Decimal] = {}
        self._offered: set[Asset] = set()
        """The tokens of which a sale has been accepted."""

    def row(self, wallet: SimWallet, token: str | None) -> Json:
        unseen = sum(self._unseen.get((wallet, token), {}).values(), ZERO)
        cached = max(wallet.held(token) - unseen, ZERO)
        allowances = {each: UNLIMITED if self.is_approved(each, for_cash=token is None) else 0 for each in SPENDERS}
        return {
            "balance": str(int(cached * MILLION)),
            "allowances": {spender: str(amount) for spender, amount in allowances.items()},
        }

    def refresh(self, wallet: SimWallet, token: str | None) -> None:
        self._unseen.pop((wallet, token), None)
        self._at_last_refresh[wallet, token] = wallet.held(token)

    def transfer(self, wallet: SimWallet, token: str | None, amount: Decimal) -> None:
        """Change the wallet. The cache has it after a refresh."""
        self._change(wallet, token, amount)

    def trade(self, wallet: SimWallet, token: str, cash: Decimal, shares: Decimal) -> None:
        """Change the wallet. The cache has it after a moment."""
        cash_change, shares_change = self._change(wallet, None, cash), self._change(wallet, token, shares)

        def catch_up() -> None:
            self._unseen[wallet, None].pop(cash_change, None)
            self._unseen[wallet, token].pop(shares_change, None)

        if self._quirks:
            self._timeline.after(self._random.uniform(*TRADE_LAG_MS), catch_up)

    def sellable(self, wallet: SimWallet, token: str) -> Decimal:
        """Until a token's first sale, the venue knows only of the shares that its last refresh found."""
        if self._quirks and (wallet, token) not in self._offered:
            return min(wallet.held(token), self._at_last_refresh.get((wallet, token), ZERO))
        return wallet.held(token)

    def note_sale(self, order: UserOrder) -> None:
        self._offered.add((order.wallet, order.token))

    def unapproved_spender(self, order: UserOrder) -> str | None:
        """A contract whose approval the order lacks. A purchase needs one for cash, and a sale one for shares."""
        if order.market.version == "v2":
            needed = [V2_EXCHANGE]
        elif order.market.neg_risk:
            needed = [NEG_RISK_EXCHANGE, NEG_RISK_ADAPTER]
        else:
            needed = [STANDARD_EXCHANGE]
        return next((each for each in needed if not self.is_approved(each, for_cash=order.side == "BUY")), None)

    def may_convert(self, market: SimMarket, *, for_cash: bool) -> bool:
        """A split needs an approval for cash, and a merge or a redemption one for shares."""
        return self.is_approved(converter_of(market), for_cash=for_cash)

    def is_approved(self, spender: str, *, for_cash: bool) -> bool:
        lacking = {each.fault.variant or "all" for each in self._faults.covering("no_approval")}
        if "shares" in lacking and not for_cash:
            return False
        if "neg_risk_adapter" in lacking and spender.lower() == NEG_RISK_ADAPTER.lower():
            return False
        if "converters" in lacking and spender.lower() in map(str.lower, CONVERTERS):
            return False
        return "all" not in lacking

    def _change(self, wallet: SimWallet, token: str | None, amount: Decimal) -> int:
        """Returns the change's number among those that are unseen."""
        if token is None:
            wallet.cash += amount
        else:
            wallet.shares[token] += amount
        number = next(self._numbers)
        if self._quirks:
            self._unseen[wallet, token][number] = amount
        return number
