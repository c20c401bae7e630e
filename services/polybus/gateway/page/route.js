// The address holds the whole view, so any view can be linked: #/markets/SLUG?q=btc&sort=-spread&outcome=1

export const VIEWS = ["markets", "arbitrage", "cluster", "accounts"];
const DEFAULTS = { q: "", sort: "-volume", show: "all", outcome: "0", levels: "best", account: "" };

export const route = {};
let changed = () => {};

function read() {
  const [, view, name = "", query] = location.hash.match(/^#\/([^/?]*)(?:\/([^?]*))?(?:\?(.*))?$/s) ?? [];
  const given = new URLSearchParams(query);
  for (const key in DEFAULTS) route[key] = given.get(key) ?? DEFAULTS[key];
  route.view = VIEWS.includes(view) ? view : VIEWS[0];
  // Unlike decodeURIComponent, this does not throw on a mangled link.
  route.name = new URLSearchParams(`name=${name.replaceAll("&", "%26")}`).get("name");
  changed();
}

export function link(changes) {
  const next = { ...route, ...changes };
  if (next.view !== "accounts") next.account = "";
  const unusual = Object.keys(DEFAULTS).filter((key) => next[key] !== DEFAULTS[key]);
  const query = new URLSearchParams(unusual.map((key) => [key, next[key]]));
  return `#/${next.view}${next.name && `/${encodeURIComponent(next.name)}`}${query.size ? `?${query}` : ""}`;
}

/** Only a `step` is one that the Back button undoes. */
export function go(changes, { step = false } = {}) {
  history[step ? "pushState" : "replaceState"](null, "", link(changes));
  read();
}

export function followRoute(onChange) {
  changed = onChange;
  addEventListener("hashchange", read);
  read();
}
