// What the page knows, built from the gateway's frames.

const HISTORY_MS = 3600_000;

export function isOpen({ start_ms, end_ms }, now) {
  return (start_ms ?? 0) <= now && now < (end_ms ?? Infinity);
}

export class Store {
  /** By id: a listing, its quote, and `text` to search in. */
  rows = new Map();
  /** Changes whenever a row comes, goes or is described anew. */
  shape = 0;
  sections = {};
  /** The gateway keeps a few minutes of each market. For the one on show, this goes on for an hour. */
  history = { market: null, points: [] };
  /** Whether the page is in touch with the gateway, and the gateway with the bus. Set before each redraw. */
  trusted = false;

  apply({ listings, quotes, gone, sections }, first) {
    if (first) {
      this.rows.clear();
      this.sections = {};
      this.history = { market: null, points: [] };
    }
    if (first || listings.length || gone.length) this.shape++;
    for (const id of gone) this.rows.delete(id);
    for (const listing of listings) this.#list(listing);
    for (const quote of quotes) this.#quote(...quote);
    Object.assign(this.sections, sections);
    if (sections.prices) this.#remember(sections.prices);
  }

  get now() {
    return this.sections.now_ms;
  }

  /** The status to show. It is the only way to `live`, and an unknown one never counts as that. */
  status({ status }) {
    return this.trusted || status === "closed" ? status : "stale";
  }

  /** A section about one market, unless it is still that of the market shown before. */
  about(market, name) {
    return this.sections[name]?.market === market ? this.sections[name] : null;
  }

  /** The row with this slug or condition id, or the open window of this series. */
  find(name) {
    let window = null;
    for (const row of this.rows.values()) {
      if (row.slug === name || row.market === name) return row;
      if (row.series === name && isOpen(row, this.now) && !(window?.end_ms < row.end_ms)) window = row;
    }
    return window;
  }

  #list(listing) {
    const text = [listing.question, listing.slug, listing.event, listing.group].join(" ").toLowerCase();
    this.rows.set(listing.id, Object.assign(this.rows.get(listing.id) ?? {}, listing, { text }));
  }

  #quote(id, status, bid, ask, last, changes) {
    const row = this.rows.get(id);
    const moved = (side, level) => row[side] && level && row[side][0] !== level[0];
    if (moved("bid", bid)) row.bidMoved = this.now;
    if (moved("ask", ask)) row.askMoved = this.now;
    Object.assign(row, { status, bid, ask, last, changes });
  }

  #remember({ market, since_ms, points }) {
    const { history } = this;
    const continues = history.market === market && history.since_ms === since_ms && points.length;
    const [from, to] = continues ? [points.at(-1)[0] - HISTORY_MS, points[0][0]] : [0, 0];
    const older = history.points.filter(([at]) => at >= from && at < to);
    this.history = { market, since_ms, points: older.concat(points) };
  }
}
