"""A user's trade, from its match until it is confirmed or fails."""

import itertools
import random

from polybus.runtime.config.sim import SimSettings
from polybus.sim.balances import Balances
from polybus.sim.book import PRICE_TEXT, mirror, size_text
from polybus.sim.catalogue import digest
from polybus.sim.dust import Dust
from polybus.sim.faults import Fault, Faults
from polybus.sim.timeline import Timeline
from polybus.sim.user_channel import UserChannel
from polybus.sim.user_rows import UserRows
from polybus.sim.wallets import ZERO, Json, Match, UserOrder, WalletTrade, total_fee, total_money, total_size

STRANGER = "0x" + "5" * 40
OTHER_SIDE = {"BUY": "SELL", "SELL": "BUY"}
HELD_CHECK_MS = 100
"""How often a held trade looks whether its fault has ended."""


class Settlement:
    def __init__(
        self,
        settings: SimSettings,
        timeline: Timeline,
        faults: Faults,
        balances: Balances,
        channel: UserChannel,
        rows: UserRows,
        dust: Dust,
    ) -> None:
        self._settings, self._timeline, self._faults = settings, timeline, faults
        self._balances, self._channel, self._rows, self._dust = balances, channel, rows, dust
        self._random = random.Random(f"orders {settings.seed}")
        self._numbers = itertools.count(1)

    def begin(self, order: UserOrder, matches: list[Match], *, maker: bool) -> None:
        """Make one trade of these matches, announce it, and confirm or fail it in due course."""
        trade = self._trade(order, matches, maker=maker)
        order.trades.append(trade)
        order.wallet.trades.append(trade)
        order.wallet.unconfirmed.append(trade)
        trade.announced_ms = self._channel.publish_trade(trade)
        holding = self._faults.trigger("hold_settlement", market=order.market.id)
        failing = self._faults.trigger("fail_settlement", market=order.market.id)

        def conclude() -> None:
            if holding and holding.fault in self._faults:
                self._timeline.after(HELD_CHECK_MS, conclude)
            elif failing:
                self._fail(trade, failing.fault)
            else:
                self._confirm(trade)

        self._timeline.after(self._settings.settlement_ms, conclude)

    def _trade(self, order: UserOrder, matches: list[Match], *, maker: bool) -> WalletTrade:
        shares, money = total_size(matches), total_money(matches)
        fee = ZERO if maker else total_fee(order.market, matches)
        taker = self._party(order, matches[-1], ours=not maker)
        makers = [self._party(order, each, ours=maker) for each in matches]
        now = str(self._timeline.ms // 1000)
        row = {
            **{name: taker[name] for name in ("owner", "maker_address", "asset_id", "outcome", "side", "price")},
            "id": self._new_id()[:32],
            "taker_order_id": taker["order_id"],
            "market": order.market.id,
            "size": size_text(shares),
            "trader_side": "MAKER" if maker else "TAKER",
            "maker_orders": makers,
            "status": "MATCHED",
            "fee_rate_bps": "0",
            "bucket_index": 0,
            "transaction_hash": "",
            "match_time": now,
            "last_update": now,
        }
        return WalletTrade(
            order,
            cash=-money - fee if order.side == "BUY" else money - fee,
            shares=shares if order.side == "BUY" else -shares,
            json=row,
            maker_prices=[
                self._dust.maker_price(order.market, match, flipped=party["asset_id"] != order.token)
                for match, party in zip(matches, makers, strict=True)
            ],
            blank_while_pending=self._rows.draw_blank_while_pending(),
        )

    def _party(self, order: UserOrder, match: Match, *, ours: bool) -> Json:
        """The other party trades our outcome on the other side, or the other outcome on our side."""
        flipped = 0 if ours else self._random.getrandbits(1)
        outcome = order.outcome ^ flipped
        return {
            "order_id": order.id if ours else f"0x{self._new_id()}",
            "owner": order.key if ours else "",
            "maker_address": order.wallet.address if ours else STRANGER,
            "asset_id": order.market.tokens[outcome],
            "outcome": order.market.outcomes[outcome],
            "side": order.side if ours or flipped else OTHER_SIDE[order.side],
            "price": PRICE_TEXT[mirror(match.price, flipped)],
            "matched_amount": size_text(match.size),
            "fee_rate_bps": "0",
        }

    def _fail(self, trade: WalletTrade, fault: Fault) -> None:
        self._end(trade, status="FAILED")
        if fault.variant == "then_confirm":
            self._timeline.after(fault.ms, lambda: self._confirm(trade))

    def _confirm(self, trade: WalletTrade) -> None:
        if trade.order.wallet.held(trade.order.token) + trade.shares < 0:  # they have left since the match
            self._end(trade, status="FAILED")
            return
        self._balances.trade(trade.order.wallet, trade.order.token, trade.cash, trade.shares)
        self._end(trade, status="CONFIRMED", transaction_hash=f"0x{self._new_id()}")

    def _end(self, trade: WalletTrade, **changes: str) -> None:
        wallet = trade.order.wallet
        if trade in wallet.unconfirmed:
            wallet.unconfirmed.remove(trade)
        trade.json = trade.json | changes | {"last_update": str(self._timeline.ms // 1000)}
        self._channel.publish_trade(trade)

    def _new_id(self) -> str:
        return digest(self._settings.seed, "trading", next(self._numbers))
