"""Finds the problems that are worth a message in the cluster's replies. There is no I/O here."""

from collections.abc import Iterator, Mapping
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from polybus.wire.accounts import Block
from polybus.wire.bots import Bots
from polybus.wire.health import Health
from polybus.wire.orders import LedgerReport

LIMIT_CODES: Final = ("trade_limit", "event_limit", "total_limit", "daily_loss", "not_enough_cash")
LIMIT_QUIET_MINUTES: Final = 10
"""A limit counts as reached until it has refused nothing for this long."""
RECENT_REFUSAL_SECS: Final = 60
"""The tracker times the rest of those minutes, because a new trader has forgotten the refusals."""
BOT_STABLE_US: Final = 60_000_000
BOT_STARTING_SECS: Final = 120.0
UNKNOWN_ORDER_SECS: Final = 10.0
VENUE_SECS: Final = 60.0
STEADY_SECS: Final = 30.0


class Problem(Struct, frozen=True):
    key: str
    """The same for as long as the problem lasts."""
    text: str
    end_text: str
    begin_after_secs: float = 0
    """It is reported once it has lasted this long."""
    end_after_secs: float = 0
    """Its end is reported once it has been gone for this long."""
    market: str | None = None
    """A condition id in the texts, for which a reader would rather have the slug."""


def with_slug(problem: Problem, slugs: Mapping[str, str]) -> Problem:
    if (market := problem.market) is None or market not in slugs:
        return problem
    text, end_text = (each.replace(market, slugs[market]) for each in (problem.text, problem.end_text))
    return replace(problem, text=text, end_text=end_text)


def of_trading(ledger: LedgerReport, now_us: int) -> Iterator[Problem]:
    """Of problems with the same key, the first counts."""
    yield from map(_of_block, sorted(ledger.blocks, key=lambda block: block.mode != "paper"))
    for count in ledger.refusals:
        if count.code in LIMIT_CODES and now_us - count.last_us < RECENT_REFUSAL_SECS * 10**6:
            yield Problem(
                f"limit/{count.account}/{count.code}",
                f"Limit reached: {count.code} refuses requests of {count.account}."
                f" See polybus ledger --account {count.account}",
                f"{count.code} has refused nothing of {count.account} for {LIMIT_QUIET_MINUTES} minutes",
                end_after_secs=60 * LIMIT_QUIET_MINUTES - RECENT_REFUSAL_SECS,
            )
    if ledger.low_wallet:
        text = f"The wallet is too low to trade: {ledger.low_wallet}"
        yield Problem("wallet", text, "The wallet no longer limits trading", end_after_secs=STEADY_SECS)


def _of_block(block: Block) -> Problem:
    if block.code == "halted":
        # A halt of everything has a block for each mode, with one remedy. Only live trading is ever halted alone.
        halted = "Trading" if block.mode == "paper" else "Live trading"
        if block.account:
            halted = f"The account {block.account}"
        key = f"halt/{block.account}/{block.remedy}"
        return Problem(key, f"{halted} is halted: {block}", f"{halted}: the halt has ended ({block.cause})")
    if block.code == "daily_loss":
        owner = block.account or f"all {block.mode} accounts"
        end_text = f"The daily loss limit no longer stops {owner}"
        return Problem(f"limit/{owner}/{block.code}", f"Limit reached: {block}", end_text)
    if block.market:
        text, end_text = f"{block.market} is blocked: {block}", f"{block.market} is no longer blocked"
        return Problem(f"blocked/{block.mode}/{block.market}", text, end_text, UNKNOWN_ORDER_SECS, market=block.market)
    text, end_text = f"All {block.mode} orders are refused: {block}", f"{block.code} no longer refuses orders"
    return Problem(f"refused/{block.mode}/{block.code}", text, end_text, VENUE_SECS, STEADY_SECS)


def of_bots(reply: Bots) -> Iterator[Problem]:
    """A bot that keeps crashing is one problem, and a second once it is left as failed."""
    for bot in reply.bots:
        name = f"The bot {bot.name}"
        has_just_crashed = bot.error_us is not None and reply.sent_us - bot.error_us < BOT_STABLE_US
        if bot.state == "failed":
            text = f"{name} has failed, and stays down until polybus bots start {bot.name}: {bot.error}"
            yield Problem(f"failed/{bot.name}", text, f"{name} is no longer failed")
        if bot.state == "restarting" or (has_just_crashed and bot.state in ("starting", "running")):
            yield Problem(crash_key(bot.name), f"{name} has crashed: {bot.error}", f"{name} has stopped crashing")
        elif bot.state == "starting":
            text = f"{name} has been starting for two minutes"
            yield Problem(f"starting/{bot.name}", text, f"{name} is no longer starting", BOT_STARTING_SECS)


def crash_key(bot: str) -> str:
    return f"crashed/{bot}"


def undecided_bots(reply: Bots) -> set[str]:
    """The keys of crashes that have not ended well, though the bot is no longer being restarted."""
    return {crash_key(bot.name) for bot in reply.bots if bot.state == "failed"}


def of_feed(health: Health, stale_secs: float) -> Iterator[Problem]:
    for market in health.followed_not_live:
        text = f"The followed market {market} has not been live for {stale_secs:g} s"
        end_text = f"{market} is live again, or no longer followed"
        yield Problem(f"stale/{market}", text, end_text, stale_secs, min(stale_secs, STEADY_SECS), market)
