// The depth ladder: asks above, bids below, and the spread between them. Accounts' open orders are marked on it.

import { midpoint, places, rounded, spell, spread, units } from "./decimal.js";
import { h } from "./dom.js";
import { count, price, size } from "./format.js";
import { card, choice } from "./parts.js";
import { go, route } from "./route.js";

const BEST = 10;

/** Each level as `[price, size, total of the sizes so far]`. */
export function accumulated(levels) {
  let total = 0n;
  return levels.map(([at, shares]) => [at, shares, spell((total += units(shares)))]);
}

/** A paper order is in no book, so its price may need a level of its own. */
function withOrders(levels, orders, sign) {
  const missing = new Set(orders.map(({ price: at }) => at).filter((at) => !levels.some((level) => level[0] === at)));
  return [...levels, ...[...missing].map((at) => [at, "0"])].sort(([a], [b]) => sign * (Number(a) - Number(b)));
}

function orderMark({ account, mode, outcome, size: whole, filled, state }) {
  const left = spell(units(whole) - units(filled));
  const title = `${account}, ${mode}: ${left} shares, placed in ${outcome}, ${state}`;
  return h("span.tag.order", { class: mode === "live" ? "bad" : null, title }, `${mode} ${rounded(left, 2)}`);
}

/** `orders` are in terms of the book's outcome. */
export function ladder(book, tick, orders) {
  const all = route.levels === "all";
  const own = { bid: orders.filter(({ side }) => side === "BUY"), ask: orders.filter(({ side }) => side === "SELL") };
  const sides = [withOrders(book.bids.levels, own.bid, -1), withOrders(book.asks.levels, own.ask, 1)];
  const [bids, asks] = sides.map((levels) => accumulated(levels.slice(0, all ? undefined : BEST)));
  const [bid, ask] = [book.bids.levels[0], book.asks.levels[0]];
  const most = Math.max(...[bids, asks].map((side) => Number(side.at(-1)?.[2] ?? 0))) || 1;
  // Levels from before a change of tick can be finer than it.
  const finest = [...bids, ...asks].reduce((best, [at]) => (places(at) > places(best) ? at : best), tick);
  const rung = (kind) => ([at, shares, total]) =>
    h("tr", { class: kind, vars: { total: Number(total) / most, own: Number(shares) / most } },
      h("td.at", price(at, finest), own[kind].filter((order) => order.price === at).map(orderMark)),
      h("td.num", size(shares === "0" ? null : shares)), h("td.num.total", size(total)));
  const beyond = (side) =>
    all && side.count > side.levels.length &&
    h("tr.beyond", h("td", { colspan: 3 }, `${count(side.count - side.levels.length)} more`));
  const half = (kind, ...rungs) => h(`.half.${kind}`, { tabindex: all ? 0 : null }, h("table", h("tbody", rungs)));
  const options = [["best", `Best ${BEST}`], ["all", `All ${count(book.bids.count + book.asks.count)}`]];
  return card("ladder", "Book", h("span.switch", choice(options, route.levels, (levels) => go({ levels }))),
    h(".priced",
      h("table", h("thead", h("tr", h("th", "Price"), h("th.num", "Size"), h("th.num", "Total")))),
      half("asks", beyond(book.asks), asks.map(rung("ask")).reverse()),
      h(".middle",
        h("span", "Mid ", h("b", price(midpoint(bid, ask), tick))),
        h("span", "Spread ", h("b", price(spread(bid, ask), tick)))),
      half("bids", bids.map(rung("bid")), beyond(book.bids))));
}
