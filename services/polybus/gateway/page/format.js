// How numbers and times are written.

import { padded, places, rounded } from "./decimal.js";
import { h } from "./dom.js";

export const NONE = "–";

const whole = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (value) => (value == null ? NONE : whole.format(value));
export const compact = (value) => (value == null ? NONE : short.format(value));
export const millis = (value) => (value == null ? NONE : `${value.toFixed(value < 100 ? 1 : 0)} ms`);
export const megabytes = (bytes) => `${(bytes / 2 ** 20).toFixed(bytes < 2 ** 20 * 10 ? 1 : 0)} MB`;
export const words = (name) => name.replaceAll("_", " ");

export function price(text, tick = "0.01") {
  return text == null ? NONE : padded(text, places(tick));
}

/** To a hundredth of a share, so that the points line up. A longer one has its exact value as a tooltip. */
export function size(text) {
  if (text == null) return NONE;
  const exact = places(text) <= 2;
  const near = exact ? text : rounded(text, 2);
  const [shares, fraction] = (exact || near !== "0" ? padded(near, 2) : "<0.01").split(".");
  return h("span", { title: exact ? null : text }, shares, h("span.fraction", `.${fraction}`));
}

/** To the cent, with the exact amount as its tooltip. */
export function dollars(text, { signed = false } = {}) {
  const negative = text.startsWith("-");
  const sign = negative ? "−" : signed && text !== "0" ? "+" : "";
  const tone = signed && sign ? (negative ? "bad" : "good") : null;
  return h("span", { class: tone, title: text }, `${sign}$${padded(rounded(text.replace("-", ""), 2), 2)}`);
}

function iso(ms, from, to) {
  return (ms && new Date(ms).toJSON()?.slice(from, to).replace("T", " ")) || NONE;
}

export const clock = (ms) => iso(ms, 11, 19);
export const fineClock = (ms) => iso(ms, 11, 23);
export const date = (ms) => iso(ms, 0, 16);

export function duration(secs) {
  if (secs < 60) return `${Math.floor(secs)}s`;
  if (secs < 3600) return `${Math.floor(secs / 60)}m ${String(Math.floor(secs % 60)).padStart(2, "0")}s`;
  if (secs < 86400) return `${Math.floor(secs / 3600)}h ${String(Math.floor((secs / 60) % 60)).padStart(2, "0")}m`;
  return `${count(Math.floor(secs / 86400))}d`;
}

export function remaining(endMs, nowMs) {
  return endMs == null ? NONE : endMs > nowMs ? duration((endMs - nowMs) / 1000) : "ended";
}

export function countdown(ms) {
  const secs = Math.ceil(ms / 1000);
  return secs < 3600 ? `${Math.floor(secs / 60)}:${String(secs % 60).padStart(2, "0")}` : duration(secs);
}
