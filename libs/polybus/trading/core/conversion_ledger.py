"""The part of a ledger's fold that books merges, splits, winnings and their redemption."""

from collections.abc import Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Final

from msgspec.structs import replace

from polybus.book.money import ZERO, plain
from polybus.trading.core import entries, rows
from polybus.trading.core.retired_ids import digest
from polybus.trading.core.state import ConversionRecord, TransactionRecord, Transfer, Winnings, remember
from polybus.wire.accounts import AccountPosition, Conversion, Payout
from polybus.wire.market import Market

if TYPE_CHECKING:
    from polybus.trading.core.ledger import Ledger

MAX_ENDED: Final = 1000


class ConversionLedger:
    """A conversion reserves its shares or its cash while it is open, and moves them only when it is confirmed."""

    def __init__(self, ledger: "Ledger") -> None:
        self._ledger, self._state = ledger, ledger.state

    def find(self, name: str) -> ConversionRecord | None:
        return self._state.conversions.get(name) or self._state.ended_conversions.get(name)

    def is_retired(self, name: str) -> bool:
        return _digest_of(name) in self._state.retired

    def open(self, account: str | None = None) -> list[Conversion]:
        everyones = (kept.conversion for kept in self._state.conversions.values())
        return [each for each in everyones if account in (None, each.account)]

    def apply(self, entry: entries.ConversionEntry) -> None:
        state = self._state
        match entry:
            case entries.ConversionAsked():
                kept = ConversionRecord(conversion=entry.conversion, digest=entry.digest, record=entry.record)
                state.conversions[entry.conversion.id] = kept
                if entry.conversion.source not in state.sources:
                    state.sources = sorted([*state.sources, entry.conversion.source])
                self._change(kept, entry.conversion)
            case entries.ConversionWithdrawn():
                kept = state.conversions[entry.conversion]
                failed = replace(kept.conversion, state="failed", reason=entry.reason, detail=entry.detail)
                self._change(kept, replace(failed, updated_us=entry.at_us))
            case entries.ConversionFound():
                self._change(ConversionRecord(conversion=entry.conversion), entry.conversion)
            case entries.TransactionBegun():
                transaction = TransactionRecord(conversions=entry.conversions, expires_us=entry.expires_us)
                state.transactions[entry.transaction] = transaction
                for name in entry.conversions:
                    state.conversions[name].transaction = entry.transaction
            case entries.TransactionReported():
                self._report(entry)

    def add_winnings(self, record: Market, payout: Payout, shares: Mapping[str, Decimal]) -> None:
        """`shares` are those that have just been paid, by token. A correction cannot take back what was redeemed."""
        account, payouts = self._state.accounts[payout.account], record.final_payouts() or {}
        winnings = account.winnings.get(record.market) or Winnings(record=record, since_us=payout.at_us)
        change = max(payout.payout, -winnings.cash)
        if payout.correction:
            winnings.shares, shares = {}, account.paid_markets[record.market].shares
        for token, size in shares.items():
            if Decimal(payouts.get(token, 0)):
                winnings.shares[token] = winnings.shares.get(token, ZERO) + size
        winnings.record = record
        account.winnings[record.market] = winnings
        self._change_due(payout.account, record.market, change)

    def retire(self, account: str) -> None:
        """The ids of a deleted account's conversions stay in use."""
        ended = self._state.ended_conversions
        for name in [name for name, kept in ended.items() if kept.conversion.account == account]:
            del ended[name]
            self._state.retired.add(_digest_of(name))

    def _report(self, entry: entries.TransactionReported) -> None:
        change = entry.change
        transaction = self._state.transactions[change.id]
        transaction.venue_id = change.venue_id or transaction.venue_id
        if change.state in ("confirmed", "failed"):
            del self._state.transactions[change.id]
        for kept in [self._state.conversions[name] for name in transaction.conversions]:
            if kept.conversion.state != change.state:
                changed = replace(kept.conversion, state=change.state, reason=change.reason, detail=change.detail)
                self._change(kept, replace(changed, transaction=change.hash, updated_us=entry.at_us))

    def _change(self, kept: ConversionRecord, conversion: Conversion) -> None:
        account, converted = self._state.accounts[conversion.account], list[AccountPosition]()
        conversion = replace(conversion, seq=account.seq + 1)
        if conversion.kind == "redeem":
            self._redeem(conversion)
        else:
            conversion, converted = self._merge_or_split(conversion, kept.record)
        kept.conversion = conversion
        if not conversion.is_open:
            self._end(kept)
        self._ledger.announce(conversion.account, conversion.source, conversion=conversion, converted=converted)

    def _merge_or_split(
        self, conversion: Conversion, record: Market | None
    ) -> tuple[Conversion, list[AccountPosition]]:
        """Returns it with its cost, and the positions that it has changed."""
        ledger, name, market = self._ledger, conversion.account, conversion.market
        account = self._state.accounts[name]
        event, position = ledger.enter(name, record) if record else ledger.held_in(name, market)
        position.converting.pop(conversion.id, None)
        converted = []
        if conversion.is_open:
            position.converting[conversion.id] = conversion
        elif conversion.state == "confirmed":
            if record and conversion.kind == "split":
                position.split(record, conversion.size)
            lots = {
                token: lot for token, lot in ledger.lots_in(name, market).items() if conversion.token in (None, token)
            }
            if conversion.kind == "merge":
                cost = position.merge(list(lots), conversion.size, conversion.cash)
                account.realised += conversion.cash - cost
                conversion = replace(conversion, cost=plain(cost))
            account.cash += conversion.cash
            for transfer in transfers_of(conversion, list(lots)):
                ledger.note_transfer(transfer)
            converted = [rows.position_of(token, lot) for token, lot in lots.items()]
        ledger.reassess(name, event)
        ledger.note_loss(name)
        return conversion, converted

    def _redeem(self, conversion: Conversion) -> None:
        """The account's cash has included the winnings since their payout. They now stop being due."""
        winnings = self._state.accounts[conversion.account].winnings.get(conversion.market)
        if winnings is None:  # a correction has taken them away meanwhile
            return
        if conversion.state == "failed":
            winnings.failures, winnings.failed_us = winnings.failures + 1, conversion.updated_us
        elif conversion.state == "confirmed":
            redeemed = min(conversion.cash, winnings.cash)
            self._change_due(conversion.account, conversion.market, -redeemed)
            self._ledger.note_transfer(Transfer(conversion.updated_us, "", redeemed, ZERO))

    def _change_due(self, name: str, market: str, change: Decimal) -> None:
        account = self._state.accounts[name]
        account.due += change
        account.winnings[market].cash += change
        if not account.winnings[market].cash:
            del account.winnings[market]

    def _end(self, kept: ConversionRecord) -> None:
        state, name = self._state, kept.conversion.id
        state.conversions.pop(name, None)
        state.unarchived.append(rows.conversion_row(kept.conversion))
        kept.record = None
        if forgotten := remember(state.ended_conversions, name, kept, MAX_ENDED):
            state.retired.add(_digest_of(forgotten))


def transfers_of(conversion: Conversion, tokens: list[str]) -> list[Transfer]:
    """What it adds to the wallet. A redemption's shares are left out, since the ledger no longer holds them."""
    shares = {"merge": -conversion.size, "split": conversion.size, "redeem": ZERO}[conversion.kind]
    at_us = conversion.updated_us
    return [Transfer(at_us, "", conversion.cash, ZERO), *(Transfer(at_us, token, ZERO, shares) for token in tokens)]


def _digest_of(name: str) -> bytes:
    """An order may have the same id."""
    return digest(f"conversion {name}".encode())
