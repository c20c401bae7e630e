"""Writes docs/reference/asyncapi.json from the types in `polybus.wire`. Run it with `make docs`."""

import ast
import inspect
import json
import re
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from polybus.wire import (
    accounts,
    arb,
    books,
    bots,
    catalogue,
    health,
    history,
    live,
    orders,
    prices,
    recycle,
    replay,
    settings,
    subjects,
)
from polybus.wire.errors import Failure
from polybus.wire.market import Lifecycle

TARGET = Path(__file__).parents[1] / "docs/reference/asyncapi.json"
Json = dict[str, Any]

PUBLISHED_NAMES = {"TradeMessage": "Trade", "PriceUpdate": "Price"}
"""In Python, the short names belong to the client's classes, whose numbers are decimals."""
PARAMETERS = {
    "group": "The series of a rolling window, else the event's slug, else the market's, reduced to [a-z0-9_-].",
    "market": "The condition id.",
    "symbol": "A market's underlying, such as btcusd.",
    "account": "The name of an account.",
    "name": "The name of a series, such as btc-updown-5m.",
}


class Channel(NamedTuple):
    address: str
    summary: str
    bodies: tuple[type, ...]
    replies: tuple[type, ...] = ()
    """Only a request has these. It may also be answered with a `Failure`."""


_OF_MARKET = "{group}", "{market}"
CHANNELS = [
    Channel(subjects.top(*_OF_MARKET), "The best bid and ask of each outcome", (books.Top,)),
    Channel(subjects.book(*_OF_MARKET), "Full depth", (books.Snapshot, books.Update, books.Status)),
    Channel(subjects.trade(*_OF_MARKET), "Each trade, once", (books.TradeMessage,)),
    Channel(subjects.lifecycle(*_OF_MARKET), "Changes to a market's record, and gaps", (Lifecycle,)),
    Channel(subjects.price("{symbol}"), "Reference prices", (prices.PriceUpdate, prices.PriceGap)),
    Channel(subjects.arb("{group}"), "Arbitrage opportunities", (arb.Opportunity,)),
    Channel(
        subjects.order("{group}"),
        "Risk decisions and paper fills",
        (orders.Approved, orders.Sent, orders.Rejected, orders.Executed, orders.Settled),
    ),
    Channel(accounts.account_subject("{account}"), "An account's orders, fills and payouts", (accounts.AccountUpdate,)),
    Channel(subjects.HEALTH, "The cluster's health, every second", (health.Health,)),
    Channel(replay.CLOCK, "The time of a replay", (replay.ReplayClock,)),
    Channel(replay.TIME, "The recorded time of the messages that follow", (replay.ReplayTime,)),
    Channel(replay.END, "The end of a replay", (replay.ReplayEnd,)),
    Channel(replay.ACK, "A consumer's answer to the clock of a lossless replay", (replay.Ack,)),
    Channel(f"{subjects.GET_BOOK}.{{market}}", "A snapshot at the current seq", (), (books.Snapshot,)),
    Channel(f"{subjects.GET_TOP}.{{market}}", "The current top", (), (books.Top,)),
    Channel(
        subjects.GET_MARKET,
        "The market, event or series of a name",
        (catalogue.MarketRequest,),
        (catalogue.MarketReply, catalogue.EventReply, catalogue.SeriesReply),
    ),
    Channel(f"{subjects.GET_SERIES}.{{name}}", "The current and next windows", (), (catalogue.SeriesReply,)),
    Channel(subjects.GET_MARKETS, "Search the catalogue", (catalogue.SearchRequest,), (catalogue.MarketPage,)),
    Channel(subjects.GET_STATUS, "The state of the cluster", (), (health.ClusterStatus,)),
    Channel(orders.GET_LEDGER, "Paper positions and orders", (orders.LedgerRequest,), (orders.LedgerReport,)),
    Channel(accounts.GET_ACCOUNTS, "Accounts", (accounts.AccountsRequest,), (accounts.Accounts,)),
    Channel(accounts.OPEN_ACCOUNT, "Open an account, or keep it", (accounts.OpenAccount,), (accounts.AccountReport,)),
    Channel(accounts.PLACE, "Place an order", (accounts.PlaceOrder,), (accounts.Order,)),
    Channel(accounts.PLACE_BATCH, "Place orders, all or none", (accounts.PlaceBatch,), (accounts.Placed,)),
    Channel(accounts.CANCEL, "Cancel orders", (accounts.CancelOrders,), (accounts.Cancelling,)),
    Channel(accounts.MERGE, "Turn pairs of shares into cash", (accounts.Convert,), (accounts.Conversion,)),
    Channel(accounts.SPLIT, "Turn cash into pairs of shares", (accounts.Convert,), (accounts.Conversion,)),
    Channel(live.REDEEM, "Redeem the live accounts' winnings now", (), (live.Redemptions,)),
    Channel(history.GET_HISTORY, "A page of the history", (history.HistoryRequest,), (history.HistoryPage,)),
    Channel(live.GET_WALLET, "The wallet of the live accounts", (), (live.Wallet,)),
    Channel(live.SETTLE, "End a live order whose fate is unknown", (live.SettleOrder,), (accounts.Order,)),
    Channel(live.RECONCILE, "Compare the wallet with the ledger", (live.ReconcileRequest,), (live.Reconciliation,)),
    Channel(accounts.DELETE_ACCOUNT, "Remove a paper account", (accounts.DeleteAccount,), (accounts.AccountReport,)),
    Channel(subjects.FOLLOW, "Have a market carried", (catalogue.FollowRequest,), (catalogue.Following,)),
    Channel(subjects.UNFOLLOW, "Withdraw a follow", (catalogue.UnfollowRequest,), (catalogue.Unfollowed,)),
    Channel(subjects.RECYCLE, "Replace sockets", (recycle.RecycleRequest,), (recycle.Recycling,)),
    Channel(bots.GET_BOTS, "The configured bots", (), (bots.Bots,)),
    Channel(bots.CONTROL_BOT, "Stop, start or restart a bot", (bots.ControlBot,), (bots.Bots,)),
    Channel(bots.BOT_LOG, "The end of a bot's log", (bots.BotLogRequest,), (bots.BotLog,)),
    Channel(settings.GET_LIMITS, "The limits in force", (), (settings.LimitsInForce,)),
    Channel(settings.APPLY_LIMITS, "Read limits and budgets again", (settings.ApplyRequest,), (settings.Applied,)),
    Channel(settings.APPLY_BOTS, "Read the bots' settings again", (settings.ApplyRequest,), (settings.Applied,)),
    Channel(subjects.HALT, "Stop trading", (orders.HaltRequest,), (orders.Switch,)),
    Channel(subjects.RESUME, "Trade again", (orders.ResumeRequest,), (orders.Switch,)),
]


def document() -> Json:
    shapes = dict.fromkeys([*(shape for each in CHANNELS for shape in each.bodies + each.replies), Failure])
    messages = {shape.__name__: {"payload": _ref("components", "schemas", shape.__name__)} for shape in shapes}
    channels: Json = {}
    operations: Json = {}
    for channel in CHANNELS:
        _add(channel, channels, operations)
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "polybus",
            "version": version("polybus"),
            "description": "Seen from the cluster. Ignore unknown fields and types. Amounts are decimal strings.",
        },
        "defaultContentType": "application/json",
        "servers": {"local": {"host": "127.0.0.1:4222", "protocol": "nats"}},
        "channels": channels,
        "operations": operations,
        "components": {"messages": messages | {"Empty": {"summary": "No body"}}, "schemas": _schemas(list(shapes))},
    }


def _ref(*path: str) -> Json:
    return {"$ref": "/".join(("#", *path))}


def _messages(shapes: tuple[type, ...]) -> Json:
    names = [shape.__name__ for shape in shapes] or ["Empty"]
    return {name: _ref("components", "messages", name) for name in names}


def _add(channel: Channel, channels: Json, operations: Json) -> None:
    name = re.sub(r"\.\{\w+}", "", channel.address).removeprefix(f"{subjects.PREFIX}.").replace(".", "_")
    channels[name] = {"address": channel.address, "summary": channel.summary, "messages": _messages(channel.bodies)}
    if parameters := re.findall(r"\{(\w+)}", channel.address):
        channels[name]["parameters"] = {each: {"description": PARAMETERS[each]} for each in parameters}
    action = "receive" if channel.replies or channel.address == replay.ACK else "send"
    operations[name] = {"action": action, "channel": _ref("channels", name)}
    if channel.replies:
        channels[f"{name}_reply"] = {"address": None, "messages": _messages((*channel.replies, Failure))}
        operations[name]["reply"] = {"channel": _ref("channels", f"{name}_reply")}


def _schemas(shapes: list[type]) -> Json:
    schemas = msgspec.json.schema_components(shapes, ref_template="#/components/schemas/{name}")[1]
    for struct in _structs(msgspec.Struct):
        if struct.__module__.startswith("polybus.wire.") and struct.__name__ in schemas:
            for field, text in _field_notes(struct).items():
                schemas[struct.__name__]["properties"][field]["description"] = text
    return _as_draft_7(schemas)


def _structs(base: type) -> list[type]:
    return [each for child in base.__subclasses__() for each in (child, *_structs(child))]


def _field_notes(struct: type) -> dict[str, str]:
    """The strings that follow fields in the source, which Python does not keep."""
    notes = {}
    for owner in reversed(struct.__mro__):
        if owner.__module__.startswith("polybus.wire."):
            for field, after in pairwise(ast.parse(inspect.getsource(owner)).body[0].body):
                if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                    notes[field.target.id] = " ".join(after.value.value.split())
    return notes


def _as_draft_7(node: Any) -> Any:
    """AsyncAPI builds on draft 7 of JSON Schema, which spells tuples differently, and has its own discriminator."""
    if isinstance(node, list):
        return [_as_draft_7(each) for each in node]
    if not isinstance(node, dict):
        return node
    converted = {key: _as_draft_7(value) for key, value in node.items() if key != "discriminator"}
    if "prefixItems" in converted:
        converted["items"] = converted.pop("prefixItems")
    return converted


def render() -> str:
    text = json.dumps(document(), indent=1) + "\n"
    return re.sub(r"\w+", lambda word: PUBLISHED_NAMES.get(word[0], word[0]), text)


if __name__ == "__main__":
    TARGET.write_text(render())
