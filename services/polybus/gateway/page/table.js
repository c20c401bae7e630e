// The market table. Only the rows in view exist in the document, so its cost does not grow with the markets.

import { COLUMNS, sorted } from "./columns.js";
import { draw, h } from "./dom.js";
import { count } from "./format.js";
import { choice, marketLink, note } from "./parts.js";
import { go, route } from "./route.js";
import { watchlist } from "./watchlist.js";

const SPARE_ROWS = 6;
const RESORT_MS = 2000;

const [table, head, body, nothing, filters, search] = ["table", "head", "rows", "nothing", "filters", "search"].map(
  (id) => document.getElementById(id),
);

export class Table {
  #store;
  #order = [];
  #arranged = {};
  #selected = null;
  #revealed = null;
  #pointerAt = 0;
  #height = 0;
  #described = new Map();

  constructor(store) {
    this.#store = store;
    table.addEventListener("scroll", () => this.#drawRows(), { passive: true });
    table.addEventListener("pointermove", () => (this.#pointerAt = Date.now()));
    search.addEventListener("input", () => go({ q: search.value }));
  }

  draw(selected) {
    this.#selected = selected;
    if (search.value !== route.q) search.value = route.q;
    if (!table.clientHeight) return; // on a phone, the market takes its place
    this.#height = parseFloat(getComputedStyle(table).getPropertyValue("--row"));
    this.#arrange();
    body.style.height = `${this.#order.length * this.#height}px`;
    table.setAttribute("aria-rowcount", this.#order.length + 1);
    this.#reveal(this.#height);
    this.#described.clear();
    this.#drawRows();
    draw(head, Object.entries(COLUMNS).map(heading));
    draw(nothing, !this.#order.length && this.#whyEmpty());
    draw(filters, this.#filters());
  }

  /** Selects the market that is `rows` further down. */
  move(rows) {
    this.#arrange();
    const at = this.#order.findIndex((row) => row.market === this.#selected);
    const row = this.#order[Math.max(0, Math.min(at + rows, this.#order.length - 1))];
    if (!row) return;
    this.#selected = row.market;
    go({ name: row.slug }, { step: !route.name });
  }

  toggleWatched() {
    const row = this.#store.find(this.#selected);
    if (row) watchlist.toggle(row);
    go({});
  }

  /** Opens the first match. A text that matches nothing may be a link, a token or a market that is not subscribed. */
  openFirst() {
    this.#arrange();
    const name = this.#order[0]?.slug ?? route.q.trim();
    go({ name, q: this.#order.length ? route.q : "" }, { step: true });
  }

  /** Rows keep their places for a while, and for as long as the pointer moves among them. */
  #arrange() {
    const store = this.#store;
    const view = JSON.stringify([route.q, route.sort, route.show]);
    const before = this.#arranged;
    const keepsOrder = Date.now() - Math.max(before.at, this.#pointerAt) < RESORT_MS && before.names === watchlist.names;
    if (keepsOrder && before.view === view && before.shape === store.shape && before.trusted === store.trusted) return;
    const terms = route.q.toLowerCase().split(/\s+/).filter(Boolean);
    const shown = (row) =>
      route.show === "watched" ? watchlist.has(row) : route.show !== (store.status(row) === "live" ? "not-live" : "live");
    const matches = (row) => terms.every((term) => row.text.includes(term) || row.market === term);
    this.#order = sorted([...store.rows.values()].filter((row) => shown(row) && matches(row)), route.sort, store);
    this.#arranged = { view, shape: store.shape, trusted: store.trusted, names: watchlist.names, at: Date.now() };
    if (before.view !== view) table.scrollTop = 0;
  }

  #reveal(height) {
    if (this.#revealed === this.#selected) return;
    const at = this.#order.findIndex((row) => row.market === this.#selected);
    if (at < 0) return;
    this.#revealed = this.#selected;
    const lowest = (at + 1) * height + head.offsetHeight - table.clientHeight;
    table.scrollTop = Math.min(Math.max(table.scrollTop, lowest), at * height);
  }

  /** Scrolling costs only the rows that come into view. */
  #drawRows() {
    const first = Math.max(0, Math.floor(table.scrollTop / this.#height) - SPARE_ROWS);
    const visible = this.#order.slice(first, first + Math.ceil(table.clientHeight / this.#height) + 2 * SPARE_ROWS);
    const before = this.#described;
    this.#described = new Map(visible.map((row, at) => [row, before.get(row) ?? this.#row(row, first + at)]));
    draw(body, [...this.#described.values()]);
  }

  #row(row, at) {
    const store = this.#store;
    const props = {
      key: row.id,
      role: "row",
      class: store.status(row) === "live" ? null : "not-live",
      "aria-rowindex": at + 2,
      "aria-selected": row.market === this.#selected,
      vars: { at },
      onclick: (event) => event.target.closest("a") || go({ name: row.slug }, { step: true }),
    };
    const cell = ([name, column]) => h(`.c-${name}`, { class: column.kind, role: "gridcell" }, column.cell(row, store));
    return h(".row", props, Object.entries(COLUMNS).map(cell));
  }

  #filters() {
    const store = this.#store;
    const statuses = [...store.rows.values()].map((row) => store.status(row));
    const [live, closed] = ["live", "closed"].map((name) => statuses.filter((status) => status === name).length);
    const rest = store.rows.size - live;
    const options = [
      ["all", ["All ", h("b", count(store.rows.size))]],
      ["live", ["Live ", h("b", count(live))]],
      ["not-live", ["Not live ", h("b", { class: rest > closed ? "warn" : null }, count(rest))]],
      ["watched", "Watchlist"],
    ];
    return choice(options, route.show, (show) => go({ show }));
  }

  #whyEmpty() {
    const query = route.q.trim();
    if (query) return note("No market in this table matches. ", marketLink(query, "Look it up in the catalogue"), ".");
    if (route.show === "watched") return note("None is starred. Press ☆ beside a market, or w.");
    if (this.#store.rows.size) return note(route.show === "live" ? "No market is live." : "Every market is live.");
    return note("No market has been heard of yet. They appear here as the cluster subscribes to them.");
  }
}

function heading([name, column]) {
  const direction = { [name]: "ascending", [`-${name}`]: "descending" }[route.sort];
  const isAmount = ["num", "price"].includes(column.kind) && name !== "ends";
  const largestFirst = direction ? direction === "ascending" : isAmount;
  const button = h("button", { onclick: () => go({ sort: largestFirst ? `-${name}` : name }) }, column.title);
  return h(`.c-${name}`, { class: column.kind, role: "columnheader", "aria-sort": direction }, button);
}
