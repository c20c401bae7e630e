// What the views share about accounts, and their part in one market.

import { complement } from "./decimal.js";
import { h } from "./dom.js";
import { NONE, count, dollars, price, size } from "./format.js";
import { grid, tag } from "./parts.js";

const BOT_TONES = { running: "good", starting: "warn", restarting: "warn", failed: "bad" };
const OTHER_SIDE = { BUY: "SELL", SELL: "BUY" };

/** An order or a trade in one outcome is the opposite in the other, at 1 − price. */
export function inTermsOf(token, each) {
  return each.token === token ? each : { ...each, side: OTHER_SIDE[each.side], price: complement(each.price) };
}

export const sideMark = (side) => h("span", { class: side === "BUY" ? "bid" : "ask" }, side.toLowerCase());
export const botTag = (bot) => tag(bot.state, BOT_TONES[bot.state]);
export const modeTag = (mode) => tag(mode, mode === "live" ? "bad" : null);
export const signed = (amount) => (amount === null ? NONE : dollars(amount, { signed: true }));
export const outcome = (each) => h("span.outside", each.outcome);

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
