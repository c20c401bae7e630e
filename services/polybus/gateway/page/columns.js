// The columns of the market table: what each shows, and what it sorts by. An empty value sorts last either way.

import { rounded, spread } from "./decimal.js";
import { h } from "./dom.js";
import { NONE, compact, date, price, remaining, size } from "./format.js";
import { statusMark } from "./parts.js";
import { go, link } from "./route.js";
import { watchlist } from "./watchlist.js";

const MOVED_MS = 900;
const WORST_FIRST = ["suspect", "stale", "closed", "live"];

const number = (text) => (text == null ? null : Number(text));

function quote(side, title) {
  const moved = (row, store) => Math.abs(store.now - row[`${side}Moved`]) < MOVED_MS;
  return {
    title,
    kind: "price",
    value: (row) => number(row[side]?.[0]),
    cell: (row, store) =>
      h("span", { class: moved(row, store) ? "moved" : null }, price(row[side]?.[0], row.tick_size)),
  };
}

function shares(side, title) {
  return { title, kind: "num", value: (row) => number(row[side]?.[1]), cell: (row) => size(row[side]?.[1]) };
}

/** Of the midpoint. It sorts by size, up or down, so the movers come first. */
function change(position, title) {
  const read = (row, store) => (store.status(row) === "live" ? (row.changes[position] ?? null) : null);
  const cell = (row, store) => {
    const text = read(row, store);
    if (text === null || text === "0") return h("span.dim", text ?? NONE);
    const fell = text.startsWith("-");
    return h("span", { class: fell ? "bad" : "good", title: text }, fell ? "−" : "+", price(rounded(text.replace("-", ""), 3), "0.001"));
  };
  return { title, kind: "num", value: (row, store) => number(read(row, store)?.replace("-", "")), cell };
}

function star(row) {
  const watched = watchlist.has(row);
  const toggle = (event) => {
    event.stopPropagation();
    watchlist.toggle(row);
    go({});
  };
  return h("button", { "aria-pressed": watched, "aria-label": "Watch", tabindex: -1, onclick: toggle }, watched ? "★" : "☆");
}

function text(title, read) {
  return { title, kind: "outside", value: (row) => read(row).toLowerCase(), cell: read };
}

const question = (row) => row.question || row.slug;

export const COLUMNS = {
  watch: { title: "★", value: (row) => Number(!watchlist.has(row)), cell: star },
  status: {
    title: "Status",
    value: (row, store) => WORST_FIRST.indexOf(store.status(row)),
    cell: (row, store) => statusMark(store.status(row)),
  },
  market: {
    ...text("Market", question),
    cell: (row) => h("a", { href: link({ name: row.slug }), title: question(row), tabindex: -1 }, question(row)),
  },
  group: text("Group", (row) => row.group),
  outcome: text("For", (row) => row.outcome),
  bidsize: shares("bid", "Bid size"),
  bid: quote("bid", "Bid"),
  ask: quote("ask", "Ask"),
  asksize: shares("ask", "Ask size"),
  spread: {
    title: "Spread",
    kind: "price",
    value: (row) => number(spread(row.bid, row.ask)),
    cell: (row) => price(spread(row.bid, row.ask), row.tick_size),
  },
  last: {
    title: "Last",
    kind: "price",
    value: (row) => number(row.last),
    cell: (row) => price(row.last, row.tick_size),
  },
  change1: change(0, "1 min"),
  change5: change(1, "5 min"),
  volume: {
    title: "24h vol",
    kind: "num",
    value: (row) => row.volume_24h,
    cell: (row) => (row.volume_24h ? `$${compact(row.volume_24h)}` : NONE),
  },
  ends: {
    title: "Ends",
    kind: "num",
    value: (row) => row.end_ms,
    cell: (row, store) => h("span", { title: date(row.end_ms) }, remaining(row.end_ms, store.now)),
  },
};

/** `order` is a column's name, after a minus sign for the largest first. */
export function sorted(rows, order, store) {
  const name = order.replace(/^-/, "");
  const { value } = Object.hasOwn(COLUMNS, name) ? COLUMNS[name] : COLUMNS.market;
  const sign = name === order ? 1 : -1;
  const compare = (a, b) => (a < b ? -1 : a > b ? 1 : 0);
  return rows
    .map((row) => [value(row, store), row])
    .sort(([a, one], [b, two]) => (a === null) - (b === null) || sign * compare(a, b) || compare(one.slug, two.slug))
    .map(([, row]) => row);
}
