"""Both engines, the paper executor and the basket trader: all that the trader and a backtest have in common."""

from collections.abc import Callable

from polybus.exchange.executor import Executor, Reporter
from polybus.trading.baskets.ledger import STRATEGY_ACCOUNTS
from polybus.trading.baskets.repair import BasketRepair
from polybus.trading.baskets.trader import BasketTrader
from polybus.trading.core.context import TradingContext
from polybus.trading.core.engine import Engine
from polybus.trading.ledgers import Announcement, Journals
from polybus.trading.no_venue import NoVenue
from polybus.trading.paper.executor import PaperExecutor
from polybus.trading.paper.liquidity import Liquidity
from polybus.trading.refusals import RefusalLog
from polybus.trading.settings import TradingSettings
from polybus.wire import subjects
from polybus.wire.accounts import UNKNOWN_ACCOUNT, AccountUpdate, Block, Mode, OpenAccount, account_subject
from polybus.wire.errors import BAD_REQUEST, OVER_LIMIT, RequestError
from polybus.wire.market import Market

MAX_PAPER_ACCOUNTS = 100


def subject_of(message: Announcement) -> str:
    return account_subject(message.account) if isinstance(message, AccountUpdate) else subjects.order(message.group)


class TradingSystem:
    """One for each term of a leader. Call `advance` at `due_us`, and after anything that may have appended an entry."""

    def __init__(
        self,
        journals: Journals,
        settings: TradingSettings,
        context: TradingContext,
        venue: Callable[[Reporter], Executor] | None = None,
    ) -> None:
        """Without a `venue`, the live accounts are kept and their shares paid, but nothing is sent for them."""
        self.journals, self.ledgers, self.queue, self.settings = journals, journals.ledgers, journals.queue, settings
        self.context = context
        self.refusals = RefusalLog()
        self._liquidity = Liquidity(journals.liquidity)
        self.paper_executor: PaperExecutor

        def on_paper(report: Reporter) -> Executor:
            self.paper_executor = PaperExecutor(settings.trader, context, self._liquidity, report)
            return self.paper_executor

        self.engines: dict[Mode, Engine] = {
            "live": Engine(journals.of["live"], settings.of["live"], context, venue or (lambda report: NoVenue())),
            "paper": Engine(journals.of["paper"], settings.of["paper"], context, on_paper),
        }
        self.baskets = BasketTrader(
            journals.baskets, settings.trader, context, self.engines, self._liquidity, settings.live_strategies
        )
        self._repair = BasketRepair(journals.baskets, settings.trader, context, self.engines, self._liquidity)
        for engine in self.engines.values():
            engine.on_payout = self.baskets.note_payout
        self.advance()

    @property
    def due_us(self) -> int:
        live, paper = self.engines.values()
        on_paper = min(self.paper_executor.due_us, self.paper_executor.transactions.due_us)
        return min(live.due_us, paper.due_us, on_paper, self._repair.due_us)

    def advance(self) -> None:
        live, paper = self.engines.values()
        live.advance()
        if not live.is_cancelling_all:  # live cancels go first
            paper.advance()
            self.paper_executor.advance()
            self.paper_executor.transactions.advance()
        self._repair.advance()

    def apply_settings(self, settings: TradingSettings) -> None:
        """New limits and budgets. Which accounts are live, and the delays, stay as they were at the start."""
        self.settings = settings
        self.baskets.settings = self._repair.settings = settings.trader
        for mode, engine in self.engines.items():
            engine.apply_settings(settings.of[mode])
        self.advance()

    def venue_blocks(self) -> list[Block]:
        return self.engines["live"].executor.blocks()

    def engine_of(self, account: str) -> Engine:
        if (mode := self.ledgers.mode_of(account)) is None:
            raise RequestError(UNKNOWN_ACCOUNT, f"there is no account {account}")
        return self.engines[mode]

    def bots_engine(self, account: str, *, to_cancel: bool = False) -> Engine:
        """For a bot's request about its own account."""
        mode = self.ledgers.mode_of(account)
        if mode is None or account in STRATEGY_ACCOUNTS.values():
            raise RequestError(UNKNOWN_ACCOUNT, f"no bot has opened the account {account}")
        if not to_cancel:
            self._require_mode(account, mode)
        return self.engines[mode]

    def open_account(self, request: OpenAccount) -> str | None:
        """Returns what became of the request's `cash`, if that changed the budget or could not."""
        name = request.account
        if name in STRATEGY_ACCOUNTS.values():
            raise RequestError(BAD_REQUEST, f"the account {name} belongs to the built-in strategies")
        if mode := self.ledgers.mode_of(name):
            self._require_mode(name, mode)
        elif name in self.settings.live_accounts:
            mode = "live"
        elif len(self.ledgers.of["paper"].state.accounts) >= MAX_PAPER_ACCOUNTS:
            remedy = "`polybus delete-account NAME` removes one"
            raise RequestError(OVER_LIMIT, f"there may be {MAX_PAPER_ACCOUNTS} paper accounts. {remedy}")
        return self.engines[mode or "paper"].open_account(request)

    def delete_account(self, name: str) -> None:
        engine = self.engine_of(name)
        if engine is not self.engines["paper"]:
            raise RequestError("wrong_mode", f"{name} is a live account, and only a paper one can be deleted")
        if name == STRATEGY_ACCOUNTS["paper"] and self.ledgers.baskets.state.baskets:
            raise RequestError("has_orders", f"a basket is under way. `polybus halt --account {name}` ends it")
        engine.delete_account(name)
        self.refusals.forget(name)

    def halt(self, reason: str, account: str | None = None) -> None:
        if account is not None:
            self.engine_of(account)  # raises for an unknown account
        self.journals.halt(reason, account)
        self.cancel_if_halted()

    def cancel_if_halted(self) -> None:
        """After a halt has been appended to the journals."""
        for engine in self.engines.values():
            engine.cancel_if_halted()
        self.advance()

    def resume(self, account: str | None = None) -> None:
        engines = self.engines.values() if account is None else [self.engine_of(account)]
        for engine in engines:
            engine.resume(account)

    def resolve(self, record: Market) -> None:
        """A market has ended. Its shares are paid if the record has a final result."""
        for engine in self.engines.values():
            engine.resolve(record)
        if record.final_payouts() is not None:
            self._liquidity.forget(record.market)

    def _require_mode(self, account: str, mode: Mode) -> None:
        if mode == "live" and account not in self.settings.live_accounts:
            raise RequestError("wrong_mode", f"{account} is a live account, and is no longer set to be one")
        if mode == "paper" and account in self.settings.live_accounts:
            remedy = f"Use another name, or `polybus delete-account {account}`"
            raise RequestError("wrong_mode", f"{account} is a paper account, and is now set to trade live. {remedy}")
