// The list of accounts, and of the bots that have none.

import { botTag, modeTag, signed } from "./accounts.js";
import { h } from "./dom.js";
import { NONE, clock, count, dollars, words } from "./format.js";
import { card, grid, note, tag } from "./parts.js";
import { polled } from "./polled.js";
import { link } from "./route.js";

export function accountList(store) {
  const reply = store.sections.accounts;
  const accounts = reply?.accounts ?? [];
  const bots = polled("bots", 2)?.bots ?? [];
  const line = (report) => {
    const own = bots.filter((bot) => bot.accounts.includes(report.account));
    const refused = report.latest_refusals[0];
    return [
      h("span", h("a", { href: link({ account: report.account }) }, report.account), " ", modeTag(report.mode),
        report.halt_reason !== null && [" ", tag("halted", "bad")]),
      own.length ? own.map(botTag) : NONE,
      signed(report.marked),
      signed(report.realised),
      dollars(report.available),
      count(report.positions.length),
      count(report.orders.length),
      refused ? h("span", h("span.warn.outside", words(refused.code)), " ", h("span.dim", clock(refused.at_us / 1000))) : NONE,
    ];
  };
  const headings = ["Account", "Bot", ">Profit, marked", ">Realised", ">Available", ">Positions", ">Orders", "Last refusal"];
  const why = !reply ? "Asking the trader…"
    : reply.error ? `No trader reports: ${reply.error}.` : "None yet. `polybus run BOT.py` opens one.";
  const others = bots.filter((bot) => !accounts.some((report) => bot.accounts.includes(report.account)));
  const botLine = (bot) => [bot.name, botTag(bot), h("span.outside", bot.error ?? NONE)];
  return [
    card("account-list", "Accounts", null, accounts.length ? grid(headings, accounts.map(line)) : note(why)),
    others.length > 0 && card("other-bots", "Bots without an account", null, grid(["Bot", "State", "Last error"], others.map(botLine))),
  ];
}
