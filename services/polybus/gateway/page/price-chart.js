// The best bid and ask over time, with trades. The lines break wherever the book was not live.

import { Chart, ticks, timeTicks } from "./chart.js";
import { places } from "./decimal.js";
import { h } from "./dom.js";
import { clock, price } from "./format.js";
import { card, note } from "./parts.js";

const LEAST_SPAN_MS = 30_000;

export class PriceChart extends Chart {
  /** `points` hold the prices of every outcome; `outcome` is the position of ours. */
  card(points, outcome, trades, tick, now) {
    const spells = points.map(([from, prices], at) => ({
      from,
      to: points[at + 1]?.[0] ?? Math.max(now, from),
      live: prices.length > 0,
      bid: prices[2 * outcome],
      ask: prices[2 * outcome + 1],
    }));
    const seen = spells.flatMap(({ bid, ask }) => [bid, ask]).filter(Boolean);
    if (!seen.length) return card("prices", "Price", null, note("No live price has been seen yet."));
    const end = spells.at(-1).to;
    const start = Math.min(spells[0].from, end - LEAST_SPAN_MS);
    const shown = trades.filter((trade) => trade.at_ms >= start);
    const values = [...seen, ...shown.map((trade) => trade.price)].map(Number);
    const step = Number(tick);
    const [low, high] = [Math.max(0, Math.min(...values) - step), Math.min(1, Math.max(...values) + step)];
    this.scale([start, end], [low, high]);
    const xTicks = timeTicks(start, end, this.room.x);
    const yTicks = ticks(low, high, this.room.y, step).map((value) => [value, value.toFixed(places(tick))]);
    const dot = ({ at_ms, price: at, side }) =>
      h("circle", { class: side === "BUY" ? "bid" : "ask", cx: this.x(at_ms), cy: this.y(Number(at)), r: 2.5 });
    const marks = [
      h("path.outage", { d: this.#boxes(spells.filter((spell) => !spell.live), () => [this.top, this.bottom]) }),
      h("path.band", { d: this.#boxes(spells.filter((s) => s.bid && s.ask), (s) => [this.y(+s.ask), this.y(+s.bid)]) }),
      ["bid", "ask"].map((side) => h("path.line", { class: side, d: this.#line(spells, side) })),
      shown.map(dot),
    ];
    return card("prices", "Price", this.#readout(spells, tick), this.svg("Price chart", xTicks, yTicks, marks));
  }

  #line(spells, side) {
    const piece = (spell, at) => {
      if (!spell[side]) return "";
      const y = this.y(Number(spell[side]));
      return `${spells[at - 1]?.[side] ? `V${y}` : `M${this.x(spell.from)} ${y}`}H${this.x(spell.to)}`;
    };
    return spells.map(piece).join("");
  }

  #boxes(spells, edges) {
    const box = (spell) => {
      const [top, bottom] = edges(spell);
      return `M${this.x(spell.from)} ${top}H${this.x(spell.to)}V${bottom}H${this.x(spell.from)}Z`;
    };
    return spells.map(box).join("");
  }

  #readout(spells, tick) {
    const spell = this.pointed !== null && spells.findLast(({ from }) => from <= this.pointed);
    if (!spell) return [h("span.bid", "bid"), " · ", h("span.ask", "ask"), " · dots are trades"];
    const quotes = [h("span.bid", price(spell.bid, tick)), " / ", h("span.ask", price(spell.ask, tick))];
    return [`${clock(this.pointed)} · `, spell.live ? quotes : "not live"];
  }
}
