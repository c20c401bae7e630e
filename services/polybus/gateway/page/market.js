// One market: its state, its book, charts and trades.

import { accountsIn, inTermsOf, positionsCard } from "./accounts.js";
import { midpoint, spread } from "./decimal.js";
import { DepthChart } from "./depth-chart.js";
import { draw, h } from "./dom.js";
import { NONE, count, date, duration, fineClock, price, remaining } from "./format.js";
import { ladder } from "./ladder.js";
import { card, choice, figures, marketLink, note, statusMark } from "./parts.js";
import { PriceChart } from "./price-chart.js";
import { go, link, route } from "./route.js";
import { Snippet } from "./snippet.js";
import { tradeList } from "./trades.js";
import { UnderlyingChart, windowSummary } from "./underlying.js";

const EMPTY = { levels: [], count: 0 };
const MEANINGS = {
  suspect: "This book may be wrong, and a repair is under way.",
  stale: "Changes may be missing. These are the last known prices.",
  closed: "The market has ended.",
};

const pane = document.getElementById("market");
const depthChart = new DepthChart("depth");
const priceChart = new PriceChart("prices");
const underlyingChart = new UnderlyingChart("underlying");
const snippet = new Snippet();

export function drawMarket({ market, choices, error }, store) {
  if (!market) {
    pane.className = "";
    const links = choices?.map((record) => h("li", marketLink(record.slug, record.question || record.slug)));
    draw(pane, title(route.name),
      links ? h("ul.choices", links) : note(error ? `Cannot show this: ${error}` : "Looking…"));
    return;
  }
  const row = store.find(market);
  const found = store.about(market, "depth");
  // For the moment that the first snapshot takes there are no prices, and so nothing to warn of.
  const opening = store.trusted && (!found || (!found.books.length && !found.reason && found.status === "stale"));
  const depth = found ?? { market, status: "stale", books: [] };
  const status = opening ? null : store.status(depth);
  const { record } = depth;
  pane.className = status && status !== "live" ? "not-live" : "";
  draw(
    pane,
    title(record?.question || row?.question || row?.slug || route.name, status, depth.outcomes),
    pane.className && warning(status, store.trusted ? depth : {}),
    body(depth, record?.tick_size ?? row?.tick_size ?? "0.01", store),
  );
}

function body(depth, tick, store) {
  const { market, record } = depth;
  const outcomes = depth.outcomes ?? depth.books;
  const position = outcomes[Number(route.outcome)] ? Number(route.outcome) : 0;
  const outcome = outcomes[position];
  const book = depth.books.find(({ token }) => token === outcome?.token) ?? { bids: EMPTY, asks: EMPTY };
  const tape = store.about(market, "trades");
  const asShown = (each) => (each.type === "gap" ? each : { ...inTermsOf(outcome.token, each), made: each });
  const entries = (outcome && tape?.trades.map(asShown)) ?? [];
  const trades = entries.filter(({ type }) => type === "trade");
  const accounts = accountsIn(market, store);
  const orders = outcome ? accounts.flatMap((each) => each.orders).map(asShown) : [];
  const prices = store.about(market, "underlying");
  const isWindow = record?.series && record.start_ms && record.end_ms;
  const hasUnderlying = isWindow && record.underlying;
  const points = store.history.market === market ? store.history.points : [];
  return [
    isWindow && windowSummary(record, prices, store),
    summary(depth, book, trades.at(-1), tick),
    positionsCard(accounts),
    h(".cards", { key: "cards", class: hasUnderlying ? "with-underlying" : null },
      ladder(book, tick, orders),
      hasUnderlying && underlyingChart.card(record, prices, store.now),
      priceChart.card(points, position, trades, tick, store.now),
      depthChart.card(book, tick),
      tradeList(entries, tape?.since_ms, tick),
      snippet.card(market, record, store.sections.bus?.url),
      facts(depth, store.now)),
  ];
}

function title(question, status, listed) {
  const outcomes = listed?.map(({ name }, at) => [String(at), h("span.outside", name)]) ?? [];
  return h("header.title", { key: "title" },
    h("h1.outside", { title: question }, question),
    h("span", status && statusMark(status)),
    h("span.switch.outcomes", choice(outcomes, route.outcome, (outcome) => go({ outcome }))),
    h("a.close", { href: link({ name: "" }), "aria-label": "Close the market" }, "×"));
}

function warning(status, { record, reason, books }) {
  const winner = record?.outcomes.find(({ token }) => token === record.winner);
  const pays = record?.payouts?.map((payout, at) => `${record.outcomes[at].name} pays ${payout}`).join(", ");
  const result = winner ? `${winner.name} won.` : pays && `${record.final ? "Result" : "Provisional result"}: ${pays}.`;
  const unsubscribed = ["listed", "pending"].includes(record?.state);
  const bookless = books?.length === 0 && status === "stale";
  const meaning = bookless ? "There is no book." : (MEANINGS[status] ?? MEANINGS.stale);
  const cause = unsubscribed ? `not subscribed (${record.reason ?? record.state})` : reason;
  return h("p.warning", { key: "warning", role: "status" },
    h("strong", "Not live"),
    h("span", meaning, " ", h("span.outside", result ?? (cause && `Cause: ${cause}.`))));
}

function summary(depth, book, last, tick) {
  const [bid, ask] = [book.bids.levels[0], book.asks.levels[0]];
  return h(".summary", { key: "summary" },
    h(".priced", figures(
      ["Bid", h("span.bid", price(bid?.[0], tick))],
      ["Ask", h("span.ask", price(ask?.[0], tick))],
      ["Mid", price(midpoint(bid, ask), tick)],
      ["Spread", price(spread(bid, ask), tick)],
      ["Last", price(last?.price, tick)])),
    h(".times", figures(["Last change", fineClock(depth.event_ms)], verified(depth))));
}

/** Both times are the venue's, so neither is compared with a clock of ours. */
function verified({ verified_ms, event_ms, books }) {
  if (verified_ms == null) return ["Verified up to", books.length ? h("span.warn", "never") : NONE];
  const behind = (event_ms - verified_ms) / 1000;
  const detail = behind <= 0 ? "up to date" : `${behind < 10 ? `${behind.toFixed(1)}s` : duration(behind)} before`;
  return ["Verified up to", fineClock(verified_ms), detail];
}

function facts({ market, record, epoch, seq }, now) {
  const entries = [["Condition id", market]];
  if (record) {
    const { fee, end_ms } = record;
    const charge = fee && (fee.rate === "0" ? "none" : `${fee.rate} × (p × (1 − p))^${fee.exponent} a share`);
    entries.push(
      ...record.outcomes.map(({ name, token }) => [`${name} token`, token]),
      ["Slug", record.slug],
      ["Group", [record.series ? marketLink(record.series) : record.group, record.neg_risk && " (neg-risk)"]],
      ["Ends", end_ms == null ? NONE : `${date(end_ms)} (${remaining(end_ms, now)})`],
      ["Tick, least order", `${record.tick_size}, ${record.min_order_size} shares`],
      ["Taker fee", charge ?? "unknown"],
    );
    const { rebate_rate, reward_min_size, reward_max_spread, reward_daily_rate, resolution_source } = record;
    if (rebate_rate) entries.push(["Maker rebate", `${rebate_rate} of takers' fees`]);
    if (reward_max_spread) entries.push(["Rewards", `from ${reward_min_size ?? 0} shares, within ${reward_max_spread} of the mid`]);
    if (reward_daily_rate) entries.push(["Reward pool", `$${reward_daily_rate} a day`]);
    if (resolution_source) entries.push(["Resolves by", resolution_source]);
  }
  entries.push(["Epoch, seq", epoch ? `${epoch}, ${count(seq)}` : NONE]);
  return card("facts", "Market", null,
    h("dl", entries.map(([name, value]) => [h("dt.outside", name), h("dd.outside", value)])));
}
