"""Bids for both outcomes of a series' open window. A pair of shares pays 1, so two fills earn the spread.

polybus run examples/market_maker.py
polybus backtest examples/market_maker.py --param size=20
"""

from decimal import Decimal

from polybus.client import Fill, Payout, RequestError, Timer


async def main(client, series="btc-updown-5m", size=Decimal(10), max_inventory=Decimal(30), stop_secs=15):
    feed = await client.follow(series)
    account = await client.account("maker")
    async for event in feed.events(account, timer_secs=1):
        match event:
            case Timer():
                book = feed.current
                if book and book.live and book.seconds_left > stop_secs:
                    await quote(account, book, size, max_inventory)
                elif account.open_orders():
                    await account.cancel_all()
            case Fill():
                print(f"{event.slug}: bought {event.size} {event.outcome} at {event.price}")
            case Payout():
                print(f"{event.slug}: paid {event.payout} for {event.cost}; profit so far {account.realised}")


async def quote(account, book, size, max_inventory):
    for outcome, other in (book.outcomes, reversed(book.outcomes)):
        excess = account.position(outcome) - account.position(other)
        price = outcome.best_bid.price if outcome.best_bid and excess + size <= max_inventory else None
        orders = account.open_orders(outcome)
        for order in orders:
            if order.price != price:
                await account.cancel(order)
        if price and not orders:
            try:
                await account.buy(outcome, size=size, price=price, post_only=True)
            except RequestError as refusal:
                print(f"{book.slug}: {refusal.code}: {refusal}")
