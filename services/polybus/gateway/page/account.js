// The full view of one account. The server does every sum.

import { botTag, modeTag, outcome, sideMark, signed } from "./accounts.js";
import { h } from "./dom.js";
import { NONE, clock, count, date, dollars, duration, price, size, words } from "./format.js";
import { card, figures, grid, marketLink, note, tag } from "./parts.js";
import { polled } from "./polled.js";
import { profitCards } from "./profit.js";
import { link } from "./route.js";

const MAX_ROWS = 50;
const LIMITS = {
  max_trade_cost: "One order",
  max_event_cost: "One event",
  max_total_cost: "Positions and orders",
  max_daily_loss: "Daily loss",
};

export function accountView(name, store) {
  const path = `accounts/${encodeURIComponent(name)}`;
  const reply = polled(path, 1);
  const report = reply?.accounts?.[0];
  const back = h("a", { href: link({ account: "" }) }, "All accounts");
  if (!report) return card("summary", h("span.outside", name), back, note(reply?.error ?? "Asking the trader…"));
  return [
    summaryCard(report, back, store),
    report.mode === "live" && walletCard(report),
    h(".pair", { key: "causes" }, limitsCard(report), refusalsCard(report)),
    h(".pair", { key: "profit" }, profitCards(polled(`${path}/profit`, 10))),
    holdingCards(report),
    fillsCard(report, path),
  ];
}

function summaryCard(report, back, store) {
  const bots = polled("bots", 2);
  const own = bots?.bots?.filter((bot) => bot.accounts.includes(report.account) || bot.name === report.account) ?? [];
  const botLine = (bot) => h("p.bot", "Bot ", h("b", bot.name), " ", botTag(bot),
    bot.started_us && ` for ${duration(Math.max(0, store.now - bot.started_us / 1000) / 1000)}`,
    `, restarts: ${count(bot.restarts)}`,
    bot.error && h("span.error.outside", `Last error, ${date(bot.error_us / 1000)}: ${bot.error}`));
  const noBot = !bots ? "Asking for its bot…" : bots.error ? "No bots service reports." : "No configured bot uses this account.";
  const { rebates, rewards } = report.estimates;
  return card("summary", [report.account, " ", modeTag(report.mode)], back,
    report.halt_reason !== null && h("p.note.bad.outside", `Halted: ${report.halt_reason}`),
    own.length ? own.map(botLine) : h("p.bot.dim", noBot),
    figures(
      ["Profit, marked", signed(report.marked), "estimate"],
      ["Realised", signed(report.realised)],
      ["Worst case", signed(report.worst_case)],
      ["Fees", dollars(report.fees)],
      ["Budget", dollars(report.budget)],
      ["Cash", dollars(report.cash)],
      ["Available", dollars(report.available)],
      ["Maker rebates", dollars(rebates), "estimate, not in the profit"],
      ["Liquidity rewards", dollars(rewards), "estimate, not in the profit"]));
}

function walletCard(report) {
  const wallet = polled("wallet", 5);
  const amount = (text) => (text == null ? "unknown" : dollars(text));
  return card("wallet", "Wallet", wallet?.simulated ? "simulated" : "shared by all live accounts",
    wallet?.error && note(`The wallet cannot be read: ${wallet.error}.`),
    wallet?.refusal && h("p.note.bad.outside", wallet.refusal),
    figures(
      ["Cash", amount(wallet?.cash)],
      ["Free", amount(wallet?.free)],
      ["Due to this account", dollars(report.due), "not redeemed yet"],
      ["Due to all", amount(wallet?.due)]),
    wallet?.address && h("p.bot.dim", wallet.address));
}

function limitsCard({ limit_use: uses, mode }) {
  const cell = (use) => {
    if (!use) return NONE;
    if (use.limit === null) return h("span", dollars(use.used), h("span.dim", ", no limit"));
    const bar = h("meter", { value: use.used, max: use.limit, high: 0.8 * Number(use.limit), optimum: 0 });
    return h("span", dollars(use.used), " of ", dollars(use.limit), bar);
  };
  const find = (name, scope) => uses.find((use) => use.name === name && use.scope === scope);
  const rows = Object.entries(LIMITS).map(([name, label]) => [label, cell(find(name, "account")), cell(find(name, "mode"))]);
  return card("limits", "Limits", "with open orders", grid(["Limit", "This account", `All ${mode} accounts`], rows));
}

function refusalsCard({ refusals, latest_refusals: latest }) {
  const line = (each) => [
    h("span.dim", { title: date(each.at_us / 1000) }, clock(each.at_us / 1000)),
    h("span.warn.outside", words(each.code)),
    h("span.outside", `${each.request} ${each.kind}: ${each.detail}`),
  ];
  const total = (each) => h("span", h("b", count(each.count)), ` ${each.kind}: ${words(each.code)}`);
  return card("refusals", "Latest refusals", "since the trader started",
    latest.length ? [h("p.counts", refusals.map(total)), grid(["Time", "Cause", "Detail"], latest.map(line))] : note("None."));
}

const where = (each) => [marketLink(each.slug), outcome(each)];

function holdingCards({ positions, orders }) {
  const listCard = (name, title, list, headings, line) =>
    card(name, title, list.length > MAX_ROWS ? `${MAX_ROWS} of ${count(list.length)}` : count(list.length),
      list.length ? grid(headings, list.slice(0, MAX_ROWS).map(line)) : note("None."));
  return [
    listCard("held", "Positions", positions, ["Market", "Outcome", ">Size", ">Cost", ">Mark"],
      (held) => [...where(held), size(held.size), dollars(held.cost), price(held.mark)]),
    listCard("resting", "Open orders", orders, ["Market", "Outcome", "Side", ">Price", ">Size", ">Filled", "State"],
      (order) => [...where(order), sideMark(order.side), price(order.price), size(order.size), size(order.filled),
        tag(words(order.state), order.state === "unknown" ? "bad" : null)]),
  ];
}

function fillsCard({ fills }, path) {
  const download = (table) => [" ", h("a", { href: `api/v1/${path}/history.csv?table=${table}`, download: "" }, table)];
  const line = (fill) => [
    h("span.dim", { title: date(fill.at_us / 1000) }, clock(fill.at_us / 1000)), ...where(fill), sideMark(fill.side),
    price(fill.price), size(fill.size), dollars(fill.fee),
    fill.reversed ? tag("reversed", "bad") : fill.maker ? "maker" : "taker",
  ];
  const headings = ["Time", "Market", "Outcome", "Side", ">Price", ">Size", ">Fee", "As"];
  return card("fills", "Latest fills", ["CSV:", ["fills", "payouts", "conversions"].map(download)],
    fills.length ? grid(headings, fills.map(line)) : note("None."));
}
