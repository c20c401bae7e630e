// The keyboard. The footer lists these keys.

import { VIEWS, go, route } from "./route.js";
import { toggleTheme } from "./theme.js";

const PAGE = 20;
const ARROWS = { ArrowDown: 1, ArrowUp: -1, PageDown: PAGE, PageUp: -PAGE, End: Infinity, Home: -Infinity };

const search = document.getElementById("search");
const list = document.getElementById("table");

export function listenToKeys(table, drawNow) {
  function focusSearch() {
    go({ view: "markets" });
    drawNow(); // a hidden field takes no focus
    search.focus();
    search.select();
  }

  function leaveSearch(then) {
    list.focus();
    then();
  }

  const anywhere = {
    "/": focusSearch,
    t: toggleTheme,
    ...Object.fromEntries(VIEWS.map((view, at) => [at + 1, () => go({ view }, { step: true })])),
  };
  const inMarkets = {
    j: () => table.move(1),
    k: () => table.move(-1),
    o: () => go({ outcome: route.outcome === "0" ? "1" : "0" }),
    a: () => go({ levels: route.levels === "all" ? "best" : "all" }),
    w: () => table.toggleWatched(),
    Escape: () => go(route.name ? { name: "" } : { q: "" }),
  };
  const inSearch = {
    Enter: () => leaveSearch(() => table.openFirst()),
    ArrowDown: () => leaveSearch(() => table.move(-Infinity)),
    Escape: () => leaveSearch(() => go({ q: "" })),
  };

  function actionOf({ key, target }) {
    if (target === search) return inSearch[key];
    if (route.view !== "markets") return anywhere[key];
    // Within the market's pane, these keys scroll it.
    if (key in ARROWS && !target.closest("#market")) return () => table.move(ARROWS[key]);
    return inMarkets[key] ?? anywhere[key];
  }

  addEventListener("keydown", (event) => {
    const action = !(event.ctrlKey || event.metaKey || event.altKey || event.isComposing) && actionOf(event);
    if (!action) return;
    event.preventDefault();
    action();
  });
}
