// Code that subscribes to the market on show. It will be pasted into shells and programs, so it holds no outside text
// except a name that can mean nothing to either.

import { h, redraw } from "./dom.js";
import { card, choice } from "./parts.js";

const HARMLESS = /^[a-z0-9][a-z0-9_-]{0,199}$/i;
const ADDRESS = /^(nats|tls):\/\/[\w.:[\]]+$/;

const KINDS = {
  Python: ({ name, url }) => [
    "import asyncio",
    "from polybus.client import connect",
    "",
    "async def main():",
    `    async with connect(${url ? `"${url}"` : ""}) as client:`,
    `        feed = await client.follow("${name}")`,
    "        async for book in feed.books():",
    "            if feed.is_current(book):",
    "                print(book.status, book.outcomes)",
    "",
    "asyncio.run(main())",
  ],
  Terminal: ({ name, url }) => [`${url ? `POLYBUS_NATS_URL='${url}' ` : ""}polybus watch ${name}`],
  NATS: ({ market, series, url }) => {
    const nats = url ? `nats -s '${url}'` : "nats";
    if (series) return [`${nats} request pm.v1.get.series.${series} ''`, `${nats} subscribe 'pm.v1.top.${series}.*'`];
    return [`${nats} request pm.v1.get.book.${market} ''`, `${nats} subscribe 'pm.v1.book.*.${market}'`];
  },
  HTTP: ({ name }) => [`curl '${new URL(`api/v1/books/${name}?depth=10`, location.href)}'`],
};

export class Snippet {
  #kind = "Python";
  #copied = null;
  #timer;

  /** The gateway takes only a `market` that is one part of a subject. */
  card(market, record, natsUrl) {
    const [series, slug] = [record?.series, record?.slug].map((text) => (HARMLESS.test(text ?? "") ? text : null));
    const name = series ?? slug ?? market;
    const lines = KINDS[this.#kind]({ market, series, name, url: ADDRESS.test(natsUrl) ? natsUrl : null });
    const text = `${lines.join("\n")}${lines.length > 1 ? "\n" : ""}`;
    const choose = (kind) => {
      this.#kind = kind;
      redraw();
    };
    const label = this.#copied?.text === text ? this.#copied.label : "Copy";
    const buttons = [
      h("span.switch", choice(Object.keys(KINDS).map((kind) => [kind, kind]), this.#kind, choose)),
      h("button.copy", { onclick: () => this.#copy(text), "aria-live": "polite" }, label),
    ];
    return card("snippet", "Subscribe", buttons, h("pre", { tabindex: 0 }, lines.map((line) => [line, h("br")])));
  }

  async #copy(text) {
    try {
      await navigator.clipboard.writeText(text);
      this.#copied = { text, label: "Copied" };
    } catch {
      // Browsers give no clipboard to a page that came over plain HTTP from another machine.
      getSelection().selectAllChildren(document.querySelector(".snippet pre"));
      this.#copied = { text, label: "Selected" };
    }
    redraw();
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => (this.#copied = null), 3000);
  }
}
