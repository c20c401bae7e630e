// A market's latest trades in terms of the outcome on view, newest first, with a line wherever some may be missing.

import { sideMark } from "./accounts.js";
import { h } from "./dom.js";
import { clock, fineClock, price, size } from "./format.js";
import { card, note } from "./parts.js";

/** Each of the `entries` that is a trade has the trade as it was made in `made`. */
export function tradeList(entries, since_ms, tick) {
  const line = (trade) => {
    if (trade.type === "gap") {
      return h("tr.gap", h("td", { colspan: 5 }, `Trades may be missing here: ${trade.reason}`));
    }
    const { made } = trade;
    return h("tr",
      h("td.dim", fineClock(trade.event_ms)),
      h("td", sideMark(trade.side)),
      h("td", { class: trade.side === "BUY" ? "bid" : "ask" }, price(trade.price, tick)),
      h("td.num", size(trade.size)),
      h("td.dim.outside", { title: `${made.side.toLowerCase()} ${made.outcome} at ${made.price}` }, made.outcome));
  };
  const head = h("tr", ["Time", "Taker", "Price"].map((title) => h("th", title)), h("th.num", "Size"), h("th", "Made in"));
  const body = entries.length
    ? h(".scroll", { tabindex: 0 }, h("table", h("thead", head), h("tbody", entries.map(line).reverse())))
    : note("None yet.");
  return card("trades", "Trades", since_ms && `watched since ${clock(since_ms)}`, body);
}
