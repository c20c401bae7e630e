// The cluster: health, shards and legs, workers and partitions, and the governor.

import { draw, h } from "./dom.js";
import { clock, compact, count, duration, megabytes, millis, words } from "./format.js";
import { LEVELS, healthTone, isHalted } from "./header.js";
import { card, figures, grid, marketLink, note, tag } from "./parts.js";

const PARTITIONS = 64;
const MAX_NAMED = 10;
const COVERAGE = ["live", "subscribed", "eligible", "catalogue", "followed", "shed"];
const LEG_HEADINGS = ["Leg", "State", "Role", ">Tokens", ">Messages", ">Malformed", ">Came first", ">Ping", ">Age"];
const LEG_TONES = { working: "good", ailing: "bad" };
const CHECK_TONES = { trusted: "good", working: "good", stood_down: "bad", failing: "bad" };
const AUDIT_RESULTS = { level: "Audits level", behind: "Ours wrong", rest_wrong: "REST wrong", failed: "Audits failed" };
const ACTION_TONES = { expand: "good", contract: "warn", split: "warn" };

export function drawCluster(store) {
  const { status } = store.sections;
  const main = document.getElementById("cluster");
  const latest = store.trusted ? store.sections.health : null;
  const health = [healthCard(latest, store), latest && checksCard(latest.checks)];
  const why = whyNoStatus(store);
  if (why) return draw(main, h(".column", health), h(".column", card("services", "Services", null, note(why))));
  const workers = status.members.filter(({ service }) => service === "worker");
  draw(main,
    h(".column", health, shardsCard(status), governorCard(status.governor)),
    h(".column", workersCard(workers), servicesCard(status.members)));
}

function whyNoStatus({ trusted, sections: { status } }) {
  if (!trusted) return "Unknown while the page is not live.";
  if (!status) return "Asking the governor…";
  if (status.type === "error") return `No status: ${status.error}.`;
  return status.health.source === "replay" ? "A replay has only the recorded health." : null;
}

function healthCard(health, store) {
  const tone = health?.level === 0 && isHalted(store) ? "warn" : healthTone(health);
  const step = (name, level) =>
    h("li", { class: level === health?.level ? tone : null }, `${level} ${name}`);
  const scale = h("ol.levels", LEVELS.map(step));
  if (!health) return card("health", "Health", null, scale, note("Unknown: no health message is arriving."));
  const { coverage, followed_not_live: missing } = health;
  const named = missing.slice(0, MAX_NAMED).map((name) => [" ", marketLink(store.find(name)?.slug ?? name)]);
  return card("health", "Health", health.limited_by && `limited by ${health.limited_by}`, scale,
    health.reasons.length > 0 && h("ul.reasons", health.reasons.map((reason) => h("li.outside", reason))),
    missing.length > 0 && note(`${count(missing.length)} followed and not live:`, named),
    figures(
      ...COVERAGE.map((name) => [name, count(coverage[name])]),
      ["Venue lag", millis(health.venue_lag_ms)]));
}

function checksCard(checks) {
  const state = (name) => tag(words(name), CHECK_TONES[name] ?? "warn");
  const wrong = Object.values(checks.mismatches).reduce((sum, many) => sum + many, 0);
  return card("checks", "Checks of books", "best prices and later books are always checked",
    figures(
      ["Sequence numbers", state(checks.sequence)],
      ["Holes", count(checks.holes)],
      ["Repaired by the twin", count(checks.twin_repairs)],
      ["Books found wrong", count(wrong)],
      ["Unverifiable", count(checks.unverifiable)]),
    figures(
      ["REST audit", state(checks.audit)],
      ...Object.entries(AUDIT_RESULTS).map(([result, label]) => [label, count(checks.audits[result] ?? 0)])));
}

function shardsCard({ shards }) {
  const leg = (each) => [
    each.leg,
    tag(each.state, LEG_TONES[each.state] ?? "warn"),
    each.role,
    count(each.tokens),
    compact(each.messages),
    h("span", { class: each.parse_errors ? "bad" : "dim" }, count(each.parse_errors)),
    compact(each.races_won),
    millis(each.round_trip_ms),
    duration(each.age_secs),
  ];
  const shard = (each) => {
    const facts = [
      `${count(each.covered)} of ${count(each.markets)} markets`,
      `${count(each.events_per_sec)} events/s`,
      `${count(each.reconnects)} reconnects`,
    ];
    return h("article.shard", { key: each.shard },
      h("h3", `Shard ${each.shard}`,
        each.owner ? h("span.dim", each.owner) : tag("no ingestor", "bad"),
        each.breaker && each.breaker !== "closed" && tag(`breaker ${words(each.breaker)}`, "bad"),
        h("small", { class: each.covered < each.markets ? "warn" : null }, facts.join(" · "))),
      each.last_error && h("p.note.outside", `Last error: ${each.last_error}`),
      each.legs.length > 0 && grid(LEG_HEADINGS, each.legs.map(leg)));
  };
  return card("shards", "Shards and legs", "a leg is one socket",
    shards.length ? shards.map(shard) : note("None is planned."));
}

function workersCard(workers) {
  const held = new Set(workers.flatMap(({ partitions }) => partitions));
  const worker = ({ member, partitions, books }) => {
    const cell = (_, at) =>
      h("i", { class: partitions.includes(at) ? "held" : held.has(at) ? null : "orphan", title: at });
    const tally = Object.entries(books).filter(([, many]) => many).map(([status, many]) => `${count(many)} ${status}`);
    return h("article.worker", { key: member },
      h("h3", member, h("small", [`${partitions.length} partitions`, ...tally].join(" · "))),
      h(".partitions", { role: "img", "aria-label": `Partitions ${partitions.join(", ")}` },
        Array.from({ length: PARTITIONS }, cell)));
  };
  const aside = h("span", { class: held.size < PARTITIONS ? "bad" : null }, `${held.size} of ${PARTITIONS} held`);
  return card("workers", "Workers and partitions", aside,
    workers.length ? workers.map(worker) : note("No worker reports."));
}

function servicesCard(members) {
  const line = (each) => [
    h("span", { title: `${each.host} ${each.http}` }, each.member),
    [
      tag(each.not_ready ?? "ready", each.not_ready ? "warn" : "good"),
      each.alerts.map((alert) => h(".alert.outside", alert)),
    ],
    `${Math.round(each.cpu * 100)}%`,
    megabytes(each.rss_bytes),
    duration(each.uptime_secs),
  ];
  return card("services", "Services", count(members.length),
    grid(["Member", "State", ">CPU", ">Memory", ">Up"], members.map(line)));
}

function governorCard(governor) {
  const line = (decision) => [
    h("span.dim", clock(decision.sent_us / 1000)),
    tag(decision.action, ACTION_TONES[decision.action]),
    h("span.wrap", decision.detail || decision.reason),
    count(decision.budget_tokens),
  ];
  const decisions = governor.decisions.map(line).reverse();
  const idle = governor.enabled ? "No decision yet." : "It does not adapt to load: governor.enabled is false.";
  return card("governor", "Governor", governor.enabled && "latest decision first",
    figures(
      ["Token budget", count(governor.budget_tokens), `of ${count(governor.limit_tokens)}`],
      ["Events/s", count(governor.events_per_sec)],
      ...["p50", "p95", "p99"].map((name) => [`Latency ${name}`, millis(governor[`${name}_ms`])])),
    decisions.length ? grid(["Time", "Action", "Why", ">Budget"], decisions) : note(idle));
}
