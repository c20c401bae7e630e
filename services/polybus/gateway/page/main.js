// Joins the stream, the address and the views. Whatever happens, the page is drawn at most once a screen frame.

import { accountList } from "./account-list.js";
import { accountView } from "./account.js";
import { drawArbitrage } from "./arbitrage.js";
import { drawCluster } from "./cluster.js";
import { Connection } from "./connection.js";
import { draw } from "./dom.js";
import { drawHeader, setTitle } from "./header.js";
import { listenToKeys } from "./keys.js";
import { drawMarket } from "./market.js";
import { VIEWS, followRoute, route } from "./route.js";
import { Selection } from "./selection.js";
import { Store } from "./store.js";
import { Table } from "./table.js";
import { restoreTheme } from "./theme.js";

const PANELS = { arbitrage: "ledger", cluster: "status", accounts: "accounts" };

const store = new Store();
const selection = new Selection(store);
const table = new Table(store);
const connection = new Connection((frame, first) => store.apply(frame, first), changed);
let selected = {};
let due = false;

function judge() {
  store.trusted = connection.fresh && store.sections.bus.connected;
}

/** This much goes on in a background tab, which gets no screen frames. */
function changed() {
  judge();
  selected = selection.resolve(route.view === "markets" ? route.name : "");
  connection.want({ market: selected.market, panel: selected.market ? "accounts" : PANELS[route.view] });
  setTitle(store, connection, selected.market && store.find(selected.market));
  drawSoon();
}

function drawSoon() {
  if (!due) requestAnimationFrame(drawNow);
  due = true;
}

function drawNow() {
  due = false;
  judge();
  document.body.classList.toggle("lost", !store.trusted);
  document.body.classList.remove("broken");
  try {
    drawHeader(store, connection);
    drawView();
  } catch (error) {
    // Half a drawing could leave old prices looking live.
    document.body.classList.add("broken");
    throw error;
  }
}

function drawView() {
  for (const view of VIEWS) document.getElementById(view).hidden = view !== route.view;
  if (route.view === "arbitrage") return drawArbitrage(store);
  if (route.view === "accounts") return drawAccounts();
  if (route.view === "cluster") return drawCluster(store);
  document.getElementById("market").hidden = !route.name;
  document.getElementById("markets").classList.toggle("split", Boolean(route.name));
  table.draw(selected.market);
  if (route.name) drawMarket(selected, store);
}

function drawAccounts() {
  draw(document.getElementById("accounts"), route.account ? accountView(route.account, store) : accountList(store));
}

restoreTheme();
followRoute(changed);
listenToKeys(table, drawNow);
addEventListener("resize", drawSoon);
addEventListener("redraw", drawSoon);
