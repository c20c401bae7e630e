"""Makes markets in the highest-ranked markets that the cluster carries.

    polybus run examples/many_markets_maker.py --param markets=5

It bids for both outcomes, `half_spread` under their midpoints. The more it holds of one outcome, the lower it bids for
that one and the higher for the other, so that fills tend to complete pairs. It merges the pairs back into cash.
"""

from decimal import Decimal

from polybus.client import Bid, Conversion, Fill, MarketBook, RequestError, Timer, Unavailable

WIDEST_SPREAD = Decimal("0.1")
"""The midpoint of a wider book says little about the market's value."""


async def main(
    client,
    markets=10,
    size=Decimal(20),
    half_spread=Decimal("0.01"),
    max_inventory=Decimal(60),
    merge_pairs=Decimal(20),
):
    slugs = await choose_markets(client, markets)
    feed = await client.follow(*slugs)
    account = await client.account("many-markets")
    books = {}

    async for event in feed.events(account, timer_secs=5):
        match event:
            case MarketBook():
                books[event.market] = event
                await account.quote(event, bids(account, event, size, half_spread, max_inventory))
            case Fill() if book := books.get(event.market):
                print(f"{event.slug}: bought {event.size} {event.outcome} at {event.price}")
                await account.quote(book, bids(account, book, size, half_spread, max_inventory))
            case Timer():
                for book in books.values():
                    if account.pairs(book) >= merge_pairs:
                        await merge(account, book)
            case Conversion(state="confirmed"):
                print(f"{event.slug}: {event.kind} brought {event.cash}; profit so far {account.realised}")


async def choose_markets(client, count):
    """A series' windows are left out, since they end within minutes."""
    while True:
        carried = [row.record async for row in client.markets(state="subscribed")]
        slugs = [record.slug for record in carried if record.series is None]
        if slugs:
            return slugs[:count]
        await client.sleep(1)


def bids(account, book, size, half_spread, max_inventory):
    if not book.live or book[0].spread is None or book[0].spread > WIDEST_SPREAD:
        return []

    orders = []
    yes, no = book.outcomes
    for outcome, other in [(yes, no), (no, yes)]:
        unpaired = account.position(outcome) - account.position(other)
        if outcome.midpoint is None or unpaired + size > max_inventory:
            continue
        # At the largest inventory, the skew moves both bids by a whole half spread.
        skew = half_spread * unpaired / max_inventory
        wanted = outcome.midpoint - half_spread - skew
        wanted_on_tick = wanted // book.tick_size * book.tick_size
        price = min(wanted_on_tick, outcome.best_ask.price - book.tick_size)
        if price > 0:
            orders.append(Bid(outcome, price, max(size, book.min_order_size), post_only=True))
    return orders


async def merge(account, book):
    """Pairs that cannot be merged now lose nothing: they are paid when the market resolves."""
    try:
        await account.merge(book)
    except (RequestError, Unavailable) as refusal:
        print(f"{book.slug}: not merged: {refusal}")
