// A market's latest trades, newest first, with a line wherever some may be missing.

import { h } from "./dom.js";
import { clock, fineClock, price, size } from "./format.js";
import { card, note } from "./parts.js";

export function tradeList(tape, tick) {
  const line = (trade) => {
    if (trade.type === "gap") {
      return h("tr.gap", h("td", { colspan: 5 }, `Trades may be missing here: ${trade.reason}`));
    }
    const tone = trade.side === "BUY" ? "bid" : "ask";
    return h("tr",
      h("td.dim", fineClock(trade.event_ms)),
      h("td", { class: tone }, trade.side.toLowerCase()),
      h("td.outside", trade.outcome),
      h("td", { class: tone }, price(trade.price, tick)),
      h("td.num", size(trade.size)));
  };
  const head = h("tr", ["Time", "Taker", "Outcome", "Price"].map((title) => h("th", title)), h("th.num", "Size"));
  const body = tape?.trades.length
    ? h(".scroll", { tabindex: 0 }, h("table", h("thead", head), h("tbody", tape.trades.map(line).reverse())))
    : note("None yet.");
  return card("trades", "Trades", tape?.since_ms && `watched since ${clock(tape.since_ms)}`, body);
}
