// The depth ladder: asks above, bids below, and the spread between them.

import { midpoint, places, spell, spread, units } from "./decimal.js";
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

export function ladder(book, tick) {
  const all = route.levels === "all";
  const [bids, asks] = [book.bids, book.asks].map((side) => accumulated(side.levels.slice(0, all ? undefined : BEST)));
  const most = Math.max(...[bids, asks].map((side) => Number(side.at(-1)?.[2] ?? 0)));
  // Levels from before a change of tick can be finer than it.
  const finest = [...bids, ...asks].reduce((best, [at]) => (places(at) > places(best) ? at : best), tick);
  const rung = (kind) => ([at, shares, total]) =>
    h("tr", { class: kind, vars: { total: Number(total) / most, own: Number(shares) / most } },
      h("td.at", price(at, finest)), h("td.num", size(shares)), h("td.num.total", size(total)));
  const beyond = (side, shown) =>
    all && side.count > shown.length &&
    h("tr.beyond", h("td", { colspan: 3 }, `${count(side.count - shown.length)} more`));
  const half = (kind, ...rungs) => h(`.half.${kind}`, { tabindex: all ? 0 : null }, h("table", h("tbody", rungs)));
  const options = [["best", `Best ${BEST}`], ["all", `All ${count(book.bids.count + book.asks.count)}`]];
  return card("ladder", "Book", h("span.switch", choice(options, route.levels, (levels) => go({ levels }))),
    h(".priced",
      h("table", h("thead", h("tr", h("th", "Price"), h("th.num", "Size"), h("th.num", "Total")))),
      half("asks", beyond(book.asks, asks), asks.map(rung("ask")).reverse()),
      h(".middle",
        h("span", "Mid ", h("b", price(midpoint(bids[0], asks[0]), tick))),
        h("span", "Spread ", h("b", price(spread(bids[0], asks[0]), tick)))),
      half("bids", bids.map(rung("bid")), beyond(book.bids, bids))));
}
