// Opportunities with their legs, and what the paper trader made of them.

import { percent } from "./decimal.js";
import { draw, h } from "./dom.js";
import { clock, count, dollars, duration, price, size, words } from "./format.js";
import { ledgerCards } from "./ledger.js";
import { card, figures, grid, marketLink, note, tag } from "./parts.js";

export function drawArbitrage(store) {
  const { opportunities, ledger } = store.sections;
  const main = document.getElementById("arbitrage");
  if (!opportunities) return draw(main);
  draw(main,
    h(".column", openCard(opportunities, store), closedCard(opportunities.closed)),
    h(".column", ledgerCards(ledger)));
}

function openCard({ count: total, open }, store) {
  if (!store.trusted) return card("open", "Open opportunities", null, note("Unknown while the page is not live."));
  const aside = total > open.length ? `the oldest ${open.length} of ${count(total)}` : "after fees, from live books";
  const body = open.length ? open.map((each) => opportunity(each, store.now)) : note("None at the moment.");
  return card("open", "Open opportunities", aside, body);
}

function opportunity(found, now) {
  const leg = (each) => [
    marketLink(each.slug),
    h("span.outside", each.outcome),
    price(each.limit_price, each.tick_size),
    size(each.size),
    dollars(each.cost),
    dollars(each.fee),
  ];
  return h("article.opportunity", { key: found.id },
    h("h3", tag(words(found.strategy), "good"), h("span.outside", found.group),
      h("small", `open ${duration(Math.max(0, now - found.opened_us / 1000) / 1000)}`)),
    figures(
      ["Profit", dollars(found.profit, { signed: true })],
      ["Edge", percent(found.edge)],
      ["Cost", dollars(found.cost)],
      ["Fees", dollars(found.fees)],
      ["Pays at least", dollars(found.payout)]),
    grid(["Buy in", "Outcome", "Limit", ">Size", ">Cost", ">Fee"], found.legs.map(leg)));
}

function closedCard(closed) {
  const line = (each) => [
    h("span.dim", clock(each.sent_us / 1000)),
    words(each.strategy),
    marketLink(each.legs[0]?.slug ?? each.group, each.group),
    count(each.legs.length),
    dollars(each.profit),
    percent(each.edge),
    `${((each.sent_us - each.opened_us) / 1e6).toFixed(1)}s`,
    h("span.dim", words(each.reason ?? "")),
  ];
  const headings = ["Closed", "Strategy", "Group", ">Legs", ">Profit", ">Edge", ">Lasted", "Why"];
  return card("closed", "Recently closed", "as each last stood",
    closed.length ? grid(headings, closed.map(line)) : note("None since a page was opened."));
}
