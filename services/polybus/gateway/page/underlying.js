// An up-or-down window: its countdown, and its underlying against the price to beat.

import { Chart, ticks, timeTicks } from "./chart.js";
import { padded, rounded, spell, units } from "./decimal.js";
import { h } from "./dom.js";
import { NONE, clock, countdown } from "./format.js";
import { card, figures, note } from "./parts.js";

const MAX_STEP_MS = 2000;
const SOURCES = { chainlink: "opening tick", gamma: "the venue's" };

/** To about seven figures, with the exact value as a tooltip. */
function level(text, decimals) {
  return h("span", { title: text }, padded(rounded(text, decimals), decimals));
}

function decimalsFor(text) {
  return Math.max(2, 7 - (text ?? "00000").split(".")[0].length);
}

function timeLeft({ start_ms, end_ms }, now) {
  const [label, left] = now < start_ms ? ["Opens in", start_ms - now] : ["Time left", end_ms - now];
  return [label, h("span.countdown", left > 0 ? countdown(left) : "ended")];
}

function priceToBeat({ price_to_beat, price_to_beat_source, start_ms }, decimals, now) {
  if (price_to_beat) return ["Price to beat", level(price_to_beat, decimals), SOURCES[price_to_beat_source]];
  return ["Price to beat", now < start_ms ? "at the open" : h("span.warn", "unknown")];
}

/** Only Chainlink's TWAP decides, so no other price is compared with the price to beat. */
function current(label, price, record, decimals, store) {
  if (!price?.value) return [label, NONE];
  const name = h("span.outside", `${label}, ${price.provider}`);
  if (store.status(price) !== "live") return [name, h("s.dim", level(price.value, decimals)), h("span.warn", "stale")];
  const decides = label === "TWAP" && price.provider === "chainlink" && record.price_to_beat && store.now < record.end_ms;
  if (!decides) return [name, level(price.value, decimals)];
  const lead = units(price.value) - units(record.price_to_beat);
  const [sign, tone] = lead < 0n ? ["−", "bad"] : ["+", "good"];
  const difference = h("b.lead", { class: tone }, sign, level(spell(lead < 0n ? -lead : lead), decimals));
  return [name, level(price.value, decimals), difference];
}

export function windowSummary(record, prices, store) {
  const { now } = store;
  const decimals = decimalsFor(prices?.spot?.value ?? prices?.twap?.value ?? record.price_to_beat);
  const elapsed = Math.min(Math.max((now - record.start_ms) / (record.end_ms - record.start_ms), 0), 1);
  const entries = [
    record.twap_secs && priceToBeat(record, decimals, now),
    record.twap_secs && current("TWAP", prices?.twap, record, decimals, store),
    record.underlying && current("Spot", prices?.spot, record, decimals, store),
  ];
  return h(".window", { key: "window", vars: { elapsed } }, figures(timeLeft(record, now), ...entries.filter(Boolean)));
}

export class UnderlyingChart extends Chart {
  card(record, prices, now) {
    const title = h("span.outside", record.underlying.toUpperCase());
    const lines = ["spot", "twap"].filter((kind) => prices?.[kind]?.points.length).map((kind) => [kind, prices[kind]]);
    const trouble = [prices?.twap, prices?.spot].find((price) => price && price.status !== "live")?.reason;
    if (!lines.length) {
      return card("underlying", title, null, note(h("span.outside", `No prices: ${trouble ?? "none is published"}.`)));
    }
    const points = lines.flatMap(([, price]) => price.points);
    const beat = record.price_to_beat && Number(record.price_to_beat);
    const values = [...points.map(([, value]) => Number(value)), ...(beat ? [beat] : [])];
    const [least, most] = [Math.min(...values), Math.max(...values)];
    const margin = Math.max((most - least) / 12, most * 1e-5);
    const start = Math.min(...points.map(([at]) => at));
    const end = Math.max(Math.min(record.end_ms, now + 300_000), start + 1000);
    this.scale([start, end], [least - margin, most + margin], 62);
    const levels = ticks(least - margin, most + margin, this.room.y);
    const decimals = Math.max(0, -Math.floor(Math.log10(levels[1] - levels[0] || margin) + 1e-6));
    const yTicks = levels.map((value) => [value, padded(value.toFixed(Math.min(decimals, 12)), 0)]);
    const opens = this.x(Math.min(Math.max(record.start_ms, start), end));
    const marks = [
      h("path.band", { d: `M${this.left} ${this.top}H${opens}V${this.bottom}H${this.left}Z` }),
      beat && h("path.beat", { d: `M${opens} ${this.y(beat)}H${this.right}` }),
      lines.map(([kind, price]) => h("path.line", { class: kind, d: this.#line(price.points) })),
    ];
    const aside = trouble ? h("span.warn.outside", { title: trouble }, trouble) : this.#readout(lines);
    return card("underlying", title, aside, this.svg("Underlying chart", timeTicks(start, end, this.room.x), yTicks, marks));
  }

  /** It breaks wherever ticks are missing. */
  #line(points) {
    const piece = ([at, value], index) =>
      `${at - points[index - 1]?.[0] < MAX_STEP_MS ? "L" : "M"}${this.x(at)} ${this.y(Number(value))}`;
    return points.map(piece).join("");
  }

  #readout(lines) {
    if (this.pointed === null) return [h("span.twap", "TWAP"), " · spot · dashed is the price to beat"];
    const at = ([kind, { points }]) => {
      const value = points.find(([ms]) => Math.abs(ms - this.pointed) <= 500)?.[1];
      return [" · ", h("span", { class: kind }, value ? level(value, decimalsFor(value)) : NONE)];
    };
    return [clock(this.pointed), lines.map(at)];
  }
}
