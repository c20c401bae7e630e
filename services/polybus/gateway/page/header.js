// The top of every view: where the data comes from, the cluster's health, and the alarm when nothing can be trusted.

import { draw, h, plain } from "./dom.js";
import { clock, count, date, duration } from "./format.js";
import { VIEWS, link, route } from "./route.js";
import { toggleTheme } from "./theme.js";

export const LEVELS = ["healthy", "degraded", "impaired", "survival", "offline"];
const IMPAIRED = LEVELS.indexOf("impaired");
const MAX_HALTS = 3;
const MAX_REASON = 200;
const SOURCES = { sim: "Simulated", replay: "Replay" };

export const isHalted = (store) => store.sections.halts?.length > 0;

export function healthTone(health) {
  return !health ? "warn" : (["good", "warn", "warn"][health.level] ?? "bad");
}

export function drawHeader(store, connection) {
  const { opportunities, replay } = store.sections;
  const health = store.trusted ? store.sections.health : null;
  const open = store.trusted && opportunities.count;
  const source = (label) => h("span.source", label, label === SOURCES.replay && replay && pace(replay));
  const tab = (view) =>
    h("a", { href: link({ view, account: "" }), "aria-current": view === route.view ? "page" : null },
      view, view === "arbitrage" && open > 0 && h("span.count", count(open)));
  draw(
    document.getElementById("header"),
    h("span.brand", h("img", { src: "page/icon.svg", alt: "", width: 14, height: 14 }), "polybus"),
    h("nav", VIEWS.map(tab)),
    h("span.sources", labels(store).map(source)),
    isHalted(store)
      ? h("a.health.bad", { href: link({ view: "accounts", account: "" }) }, "halted")
      : h("a.health", { class: healthTone(health), href: link({ view: "cluster" }), title: health?.reasons.join("; ") },
        health ? (LEVELS[health.level] ?? `level ${health.level}`) : "health unknown"),
    h("time", replay ? `${date(store.now).slice(0, 11)}${clock(store.now)}` : clock(store.now)),
    h("button.theme", { onclick: toggleTheme, "aria-label": "Switch between light and dark" }),
  );
  draw(document.getElementById("alarm"), alarm(store, connection));
  draw(document.getElementById("halts"), haltBanners(store.sections.halts ?? []));
}

/** A halt of everything comes once for each mode, and is shown once. */
function haltBanners(blocks) {
  const isRepeat = (block) => block.mode === "live" && !block.account
    && blocks.some((other) => other.mode === "paper" && !other.account && other.cause === block.cause);
  const halts = blocks.filter((block) => !isRepeat(block)).sort((a, b) => Boolean(a.account) - Boolean(b.account));
  const banner = ({ account, mode, cause, remedy }) => {
    const what = account ? `The account ${account}` : mode === "live" ? "Live trading" : "Trading";
    const reason = cause.length > MAX_REASON ? `${cause.slice(0, MAX_REASON)}…` : cause;
    return h("p", h("strong", `${what} is halted:`), " ", h("span.outside", reason), ` (${remedy.replaceAll("`", "")})`);
  };
  const more = halts.length - MAX_HALTS;
  return [halts.slice(0, MAX_HALTS).map(banner), more > 0 && h("p", `And ${more} more, which polybus ledger lists.`)];
}

/** A tab in the background shows nothing but this. */
export function setTitle(store, connection, market) {
  const status = market && store.status(market);
  const warning = store.trusted ? status && status !== "live" : !connection.starting;
  const parts = [warning && "NOT LIVE", isHalted(store) && "HALTED", market?.slug, ...labels(store), "polybus"];
  const title = plain(parts.filter(Boolean).join(" · "));
  if (document.title !== title) document.title = title;
}

function labels(store) {
  const sources = store.sections.bus?.sources ?? [];
  return sources.filter((source) => source !== "venue").map((source) => SOURCES[source] ?? source);
}

function pace(replay) {
  return replay.type === "end" ? " ended" : replay.speed ? ` ${replay.speed}×` : " at full speed";
}

function alarm(store, connection) {
  const { bus, health, replay } = store.sections;
  const say = (tone, head, ...text) => h("p", { class: tone }, h("strong", head), " ", text);
  const notLive = (...why) => say("bad", "Not live.", why);
  if (connection.starting) return null;
  if (connection.refusal) return notLive(`The gateway is full: ${connection.refusal}. Waiting for a place.`);
  if (!connection.fresh) {
    // Hidden from screen readers, which would otherwise repeat the alarm every second.
    const age = connection.stamp && ` What you see is ${duration(Math.abs(Date.now() - connection.stamp) / 1000)} old.`;
    return notLive("This page has no connection to the gateway.", h("span", { "aria-hidden": true }, age));
  }
  if (!bus.connected) return notLive("The gateway has lost its connection to NATS.");
  if (replay?.type === "end") return say("warn", "The replay is over:", `${replay.reason}.`);
  if (!health || health.level < IMPAIRED) return null;
  return say(healthTone(health), `Health is ${LEVELS[health.level] ?? health.level}:`, health.reasons[0]);
}
