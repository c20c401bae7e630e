// An account's realised profit, over time and by market.

import { signed } from "./accounts.js";
import { h } from "./dom.js";
import { count, date, dollars } from "./format.js";
import { card, figures, grid, marketLink, note } from "./parts.js";

const MAX_MARKETS = 15;

export function profitCards(reply) {
  if (!reply?.points?.length) {
    const why = !reply ? "Reading the history…" : reply.error ? `The history cannot be read: ${reply.error}.` : "No trades yet.";
    return card("over-time", "Realised profit", null, note(why));
  }
  const { total, markets, market_count: all } = reply;
  const line = ([slug, each]) => [marketLink(slug), signed(each.profit), dollars(each.volume), count(each.fills)];
  return [
    card("over-time", "Realised profit", "from the history, after fees",
      figures(["Profit", signed(total.profit)], ["Volume", dollars(total.volume)], ["Fills", count(total.fills)]),
      chart(reply)),
    card("by-market", "By market", all > MAX_MARKETS ? `the ${MAX_MARKETS} largest of ${count(all)}` : null,
      grid(["Market", ">Profit", ">Volume", ">Fills"], markets.slice(0, MAX_MARKETS).map(line))),
  ];
}

/** Floats only place the line. The labels are the server's own figures. */
function chart({ points, to_us: end }) {
  const amounts = points.map(([, amount]) => amount).sort((a, b) => a - b);
  const [low, high, start] = [amounts[0], amounts.at(-1), points[0][0]];
  const x = (at) => ((100 * (at - start)) / (end - start || 1)).toFixed(2);
  const y = (amount) => (low === high ? 50 : (100 * (high - amount)) / (high - low)).toFixed(2);
  const steps = points.map(([at, amount]) => `H${x(at)}V${y(amount)}`).join("");
  return h(".profit-chart",
    h(".amounts", { class: low === high ? "flat" : null }, dollars(high), low !== high && dollars(low)),
    h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": "Realised profit over time" },
      h("path.zero", { d: `M0 ${y(0)}H100` }), h("path.steps", { d: `M0 ${y(0)}${steps}H100` })),
    h(".times", h("span", date(start / 1000)), h("span", date(end / 1000))));
}
