// Small pieces that several views use.

import { h } from "./dom.js";
import { link } from "./route.js";

const STATUSES = ["live", "suspect", "stale", "closed"];

export function statusMark(status) {
  return h("span.status", { "data-status": STATUSES.includes(status) ? status : "stale" }, status);
}

/** `tone` is good, warn, bad, or nothing. */
export function tag(text, tone) {
  return h("span.tag", { class: tone }, text);
}

export function card(name, title, aside, ...body) {
  return h("section.card", { class: name, key: name }, h("header", h("h2", title), h("span.aside", aside)), body);
}

export function note(...text) {
  return h("p.note", text);
}

/** A row of `[label, value, detail]`. */
export function figures(...entries) {
  const figure = ([label, value, detail]) => h("div", h("dt", label), h("dd", value, detail && h("small", detail)));
  return h("dl.figures", entries.map(figure));
}

/** A heading that starts with ">" makes its column one of numbers. A row is its cells. */
export function grid(headings, rows) {
  const kinds = headings.map((heading) => (heading.startsWith(">") ? "num" : null));
  const labels = headings.map((heading) => heading.replace(">", ""));
  const head = labels.map((label, at) => h("th", { class: kinds[at], scope: "col" }, label));
  const line = (cells) => h("tr", cells.map((cell, at) => h("td", { class: kinds[at], "data-label": labels[at] }, cell)));
  return h(".scroll", h("table", h("thead", h("tr", head)), h("tbody", rows.map(line))));
}

/** Buttons of which one is down. `options` are `[value, label]`. */
export function choice(options, chosen, choose) {
  const button = ([value, label]) =>
    h("button", { "aria-pressed": value === chosen, onclick: () => choose(value) }, label);
  return options.map(button);
}

export function marketLink(slug, text = slug) {
  return h("a.outside", { href: link({ view: "markets", name: slug, outcome: "0" }) }, text);
}
