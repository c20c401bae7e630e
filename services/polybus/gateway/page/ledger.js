// The paper trader's results, positions and latest decisions.

import { h } from "./dom.js";
import { clock, count, dollars, size, words } from "./format.js";
import { card, figures, grid, marketLink, note, tag } from "./parts.js";

const MAX_POSITIONS = 50;
const TONES = { filled: "good", partial: "bad", killed: "warn" };

export function ledgerCards(ledger) {
  if (ledger?.type !== "ledger") {
    const why = ledger ? `No trader reports: ${ledger.error}.` : "Asking the trader…";
    return card("results", "Paper results", null, note(why));
  }
  return [results(ledger), orders(ledger.orders), positions(ledger)];
}

function results(ledger) {
  const state = ledger.halted ? tag("halted", "bad") : ledger.breaker_tripped ? tag("breaker tripped", "bad") : null;
  const prices = ledger.sources.some((source) => source !== "venue") && `, on ${ledger.sources.join(" and ")} prices`;
  return card("results", "Paper results", ["no real orders", prices, state],
    ledger.has_live && h("p.note.bad", "There are live accounts too, which these totals leave out. See polybus ledger --live."),
    ledger.halt_reason && h("p.note.bad.outside", `Halted: ${ledger.halt_reason}`),
    figures(
      ["Worst case", dollars(ledger.worst_case, { signed: true })],
      ["Realised", dollars(ledger.realised, { signed: true })],
      ["Open cost", dollars(ledger.open_cost)],
      ["Unhedged", dollars(ledger.exposure)],
      ["Fees", dollars(ledger.fees)],
      ["Loss today", dollars(ledger.daily_loss)]),
    h("p.counts", Object.entries(ledger.counts).map(([name, times]) => h("span", h("b", count(times)), ` ${name}`))));
}

function orders(list) {
  const line = (order) => {
    const what = order.result ?? order.type;
    const filled = order.fills?.filter((fill) => fill.size !== "0");
    const legs = filled && `${filled.length} of ${order.fills.length} legs`;
    return [
      h("span.dim", clock(order.sent_us / 1000)),
      h("span", order.mode === "live" && tag("live", "bad"), tag(what, TONES[what])),
      h("span.outside", order.slug ?? order.group),
      h("span.dim", { title: order.detail }, legs ?? (order.correction ? "corrected result" : words(order.reason ?? ""))),
      order.cost && dollars(order.cost),
      order.profit && dollars(order.profit, { signed: order.type !== "approved" }),
    ];
  };
  const headings = ["Time", "Order", "Group", "Detail", ">Cost", ">Profit"];
  return card("orders", list.some((order) => order.mode === "live") ? "Live and paper orders" : "Paper orders", "newest first",
    list.length ? grid(headings, list.map(line)) : note("None yet."));
}

function positions({ positions: list, next_positions_from }) {
  const outcome = (held) => h("span.outside", held.ended ? `${held.outcome} (ended, not final)` : held.outcome);
  const line = (held) => [marketLink(held.slug), outcome(held), size(held.size), dollars(held.cost)];
  const lines = list.slice(0, MAX_POSITIONS).map(line);
  const more = list.length > MAX_POSITIONS || next_positions_from != null;
  return card("positions", "Positions", more ? "the first ones; polybus ledger has all" : count(list.length),
    list.length ? grid(["Market", "Outcome", ">Size", ">Cost"], lines) : note("None."));
}
