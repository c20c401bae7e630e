// The shares on offer up to each price.

import { Chart, ticks } from "./chart.js";
import { places } from "./decimal.js";
import { h } from "./dom.js";
import { compact, price, size } from "./format.js";
import { accumulated } from "./ladder.js";
import { card, note } from "./parts.js";
import { route } from "./route.js";

// Huge orders sit at the far ends of a real book, and would flatten what is near the price.
const NEAR = 25;

export class DepthChart extends Chart {
  card(book, tick) {
    const reach = route.levels === "all" ? undefined : NEAR;
    const [bids, asks] = [book.bids, book.asks].map((side) => accumulated(side.levels.slice(0, reach)));
    const levels = [...bids, ...asks];
    if (!levels.length) return card("depth", "Depth", null, note("The book is empty."));
    const prices = levels.map(([at]) => Number(at));
    const step = Number(tick);
    const [low, high] = [Math.max(0, Math.min(...prices) - step), Math.min(1, Math.max(...prices) + step)];
    const most = Math.max(...levels.map(([, , total]) => Number(total))) * 1.05;
    this.scale([low, high], [0, most]);
    const xTicks = ticks(low, high, this.room.x, step).map((value) => [value, value.toFixed(places(tick))]);
    const yTicks = ticks(0, most, this.room.y).map((value) => [value, compact(value)]);
    const sides = [this.#side("bid", bids, this.left), this.#side("ask", asks, this.right)];
    return card("depth", "Depth", this.#readout(bids, asks, tick), this.svg("Depth chart", xTicks, yTicks, sides));
  }

  #side(kind, levels, edge) {
    if (!levels.length) return null;
    const steps = levels.map(([at, , total]) => `H${this.x(Number(at))}V${this.y(Number(total))}`);
    const d = `M${this.x(Number(levels[0][0]))} ${this.bottom}${steps.join("")}H${edge}`;
    return h("g", { class: kind }, h("path.area", { d: `${d}V${this.bottom}Z` }), h("path.line", { d }));
  }

  #readout(bids, asks, tick) {
    if (this.pointed === null) return "shares up to each price";
    const bid = bids.findLast(([at]) => Number(at) >= this.pointed);
    const level = bid ?? asks.findLast(([at]) => Number(at) <= this.pointed);
    if (!level) return "inside the spread";
    return [size(level[2]), bid ? " bid down to " : " asked up to ", price(level[0], tick)];
  }
}
