// Accounts with their profit, positions, open orders and fills. The page only shows them.

import { complement } from "./decimal.js";
import { draw, h } from "./dom.js";
import { NONE, clock, count, dollars, price, size, words } from "./format.js";
import { card, figures, grid, marketLink, note, tag } from "./parts.js";

const MAX_ROWS = 50;
const OTHER_SIDE = { BUY: "SELL", SELL: "BUY" };

/** An order or a trade in one outcome is the opposite in the other, at 1 − price. */
export function inTermsOf(token, each) {
  return each.token === token ? each : { ...each, side: OTHER_SIDE[each.side], price: complement(each.price) };
}

export const sideMark = (side) => h("span", { class: side === "BUY" ? "bid" : "ask" }, side.toLowerCase());
const modeTag = (mode) => tag(mode, mode === "live" ? "bad" : null);
const signed = (amount) => (amount === null ? NONE : dollars(amount, { signed: true }));
const outcome = (each) => h("span.outside", each.outcome);

/** Each account's part in one market, for those that have one. */
export function accountsIn(market, store) {
  const here = (list) => list.filter((each) => each.market === market);
  return (store.sections.accounts?.accounts ?? [])
    .map((each) => ({ ...each, orders: here(each.orders), fills: here(each.fills), positions: here(each.positions) }))
    .filter(({ orders, fills, positions }) => orders.length || fills.length || positions.length);
}

export function positionsCard(accounts) {
  const line = ({ account, mode, positions, orders, fills: [fill], marked }) => [
    [h("span.outside", account), " ", modeTag(mode)],
    positions.length ? positions.map((held, at) => [at > 0 && ", ", size(held.size), " ", outcome(held)]) : NONE,
    count(orders.length),
    fill ? [sideMark(fill.side), " ", size(fill.size), " ", outcome(fill), ` at ${price(fill.price)}`] : NONE,
    signed(marked),
  ];
  const headings = ["Account", "Position here", ">Orders", "Last fill", ">Profit, all markets"];
  return accounts.length > 0 && h(".own", { key: "own" }, grid(headings, accounts.map(line)));
}

export function drawAccounts(store) {
  const reply = store.sections.accounts;
  const main = document.getElementById("accounts");
  if (reply?.accounts?.length) return draw(main, reply.accounts.map(accountCard));
  const why = !reply ? "Asking the trader…"
    : reply.error ? `No trader reports: ${reply.error}.` : "None yet. `polybus run BOT.py` opens one.";
  draw(main, card("account", "Accounts", null, note(why)));
}

function accountCard(report) {
  const table = (title, list, headings, line) =>
    h("article", h("h3", title, h("small", list.length > MAX_ROWS ? `${MAX_ROWS} of ${count(list.length)}` : list.length || "none")),
      list.length > 0 && grid(headings, list.slice(0, MAX_ROWS).map(line)));
  const where = (each) => [marketLink(each.slug), outcome(each)];
  const kind = report.mode === "live" ? "real orders" : "no real orders";
  const made = card("account", h("span.outside", report.account), [kind, modeTag(report.mode)],
    figures(
      ["Profit, marked", signed(report.marked)],
      ["Realised", signed(report.realised)],
      ["Worst case", signed(report.worst_case)],
      ["Fees", dollars(report.fees)],
      ["Cash", dollars(report.cash)],
      ["Available", dollars(report.available)]),
    table("Positions", report.positions, ["Market", "Outcome", ">Size", ">Cost", ">Mark"],
      (held) => [...where(held), size(held.size), dollars(held.cost), price(held.mark)]),
    table("Open orders", report.orders, ["Market", "Outcome", "Side", ">Price", ">Size", ">Filled", "State"],
      (order) => [...where(order), sideMark(order.side), price(order.price), size(order.size), size(order.filled),
        tag(words(order.state), order.state === "unknown" ? "bad" : null)]),
    table("Latest fills", report.fills, ["Time", "Market", "Outcome", "Side", ">Price", ">Size", ">Fee", "As"],
      (fill) => [h("span.dim", clock(fill.at_us / 1000)), ...where(fill), sideMark(fill.side), price(fill.price),
        size(fill.size), dollars(fill.fee), fill.reversed ? tag("reversed", "bad") : fill.maker ? "maker" : "taker"]));
  made.props.key = report.account;
  return made;
}
