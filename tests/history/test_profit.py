from decimal import Decimal

from polybus.history.profit import DAY_US, MAX_POINTS, Profit
from polybus.history.remote import read_profit
from polybus.wire.accounts import Conversion
from polybus.wire.history import AdjustmentRow, ConversionRow, FillRow, HistoryPage, PayoutRow

OWNER, WHERE = {"account": "maker", "mode": "paper"}, {"market": "0x1", "slug": "rain"}


def fill(at_us, side, size, price, fee=0, status="confirmed"):
    names = {"key": "", "id": "", "client_id": "", "token": "1", "outcome": "Yes"}
    amounts = {"size": Decimal(size), "price": Decimal(price), "notional": size * Decimal(price), "fee": Decimal(fee)}
    return FillRow(**OWNER, **WHERE, **names, **amounts, at_us=at_us, side=side, maker=True, status=status)


def converted(at_us, kind, size, cash):
    fields = {"client_id": "", "source": "sim", "created_us": 0, "updated_us": at_us, "state": "confirmed"}
    conversion = Conversion(**OWNER, **WHERE, **fields, kind=kind, size=Decimal(size), cash=Decimal(cash))
    return ConversionRow(**OWNER, key="", at_us=at_us, conversion=conversion)


async def test_a_closed_market_has_earned_its_cash_and_each_day_has_its_part():
    paid = {"winner": "Yes", "size": Decimal(12), "cost": Decimal(0), "payout": Decimal(6), "correction": False}
    tables = {
        "fills": [
            fill(2, "BUY", 10, "0.3", "0.2"),
            fill(3, "SELL", 10, "0.6"),
            fill(4, "BUY", 9, "1", status="failed"),
        ],
        "conversions": [
            converted(1, "split", 10, -10),
            converted(5, "merge", 4, 4),
            converted(DAY_US + 1, "redeem", 6, 6),
        ],
        "payouts": [PayoutRow(**OWNER, **WHERE, **paid, key="", at_us=DAY_US, seq=1)],
        "adjustments": [],
    }

    async def ask(request):
        rows, start = tables[request.table], int(request.cursor or 0)
        return HistoryPage(rows=rows[start : start + 1], next_cursor=str(start + 1) if start < len(rows) else None)

    profit = await read_profit(ask, "maker", 2 * DAY_US)
    assert profit.total.profit == profit.by_market["rain"].profit == -10 - Decimal("3.2") + 6 + 4 + 6
    assert [amount for _, amount in profit.points] == [0, Decimal("1.9"), Decimal("2.26"), Decimal("2.8")]
    assert (profit.by_day[0].volume, profit.by_day[0].fills, profit.by_day[1].profit) == (9, 2, Decimal("0.54"))
    profit.add(AdjustmentRow(**OWNER, key="", at_us=DAY_US + 2, kind="deleted"))
    assert (profit.total.profit, profit.points) == (0, [])


def test_a_long_history_has_few_points_and_ends_at_the_total():
    profit = Profit()
    for number in range(2000):
        profit.add(fill(number * 10**7, "BUY", 1, "0.4"))
        profit.add(fill(number * 10**7, "SELL", 1, "0.5"))
    assert MAX_POINTS // 5 < len(profit.points) <= MAX_POINTS
    assert (profit.points[0][1], profit.points[-1][1]) == (0, 200)
