// Finds the market that the address names. What is not in the table is looked up in the catalogue.

import { isOpen } from "./store.js";

const RETRY_MS = 2000;

export class Selection {
  #store;
  #lookup = {};

  constructor(store) {
    this.#store = store;
  }

  /** Gives `{market}`, with its `window` for a series; `{choices}` for an event, `{error}`, or nothing yet. */
  resolve(name) {
    if (this.#lookup.name !== name) this.#lookup = { name, result: {}, due: 0 };
    const lookup = this.#lookup;
    const row = name && this.#store.find(name);
    if (lookup.result.window && !isOpen(lookup.result.window, this.#store.now)) {
      lookup.result = {};
      lookup.due = Math.min(lookup.due, Date.now() + RETRY_MS);
    }
    if (row) lookup.result = { market: row.market, window: row.series === name ? row : undefined };
    else if (name && this.#store.trusted && !lookup.result.market && Date.now() >= lookup.due) this.#ask(lookup);
    return lookup.result;
  }

  async #ask(lookup) {
    lookup.due = Infinity;
    try {
      const found = await (await fetch(`api/v1/markets/${encodeURIComponent(lookup.name)}`)).json();
      if (!lookup.result.market) lookup.result = read(found);
      if (found.code === "not_ready" || found.type === "series") lookup.due = Date.now() + RETRY_MS;
    } catch {
      lookup.due = Date.now() + RETRY_MS;
    }
  }
}

function read(found) {
  if (found.type === "market") return { market: found.market };
  if (found.type === "error") return { error: found.error };
  if (found.type === "series") {
    return found.current ? { market: found.current.market, window: found.current } : { error: "it has no open window" };
  }
  const choices = found.markets;
  if (!choices.length) return { error: "it has no open market" };
  return choices.length === 1 ? { market: choices[0].market } : { choices };
}
