// Prices, sizes and money stay exact: they are padded as text, and added as whole numbers of a tiny unit.
// Floats serve only to sort and to place things in a chart.

const PLACES = 18;

export function units(text) {
  const [whole, fraction = ""] = text.split(".");
  return BigInt(whole + fraction.padEnd(PLACES, "0").slice(0, PLACES));
}

export function spell(amount) {
  const digits = (amount < 0n ? -amount : amount).toString().padStart(PLACES + 1, "0");
  const fraction = digits.slice(-PLACES).replace(/0+$/, "");
  return (amount < 0n ? "-" : "") + digits.slice(0, -PLACES) + (fraction && `.${fraction}`);
}

export function places(text) {
  return text.split(".")[1]?.length ?? 0;
}

export function spread(bid, ask) {
  return bid && ask ? spell(units(ask[0]) - units(bid[0])) : null;
}

export function complement(price) {
  return spell(units("1") - units(price));
}

export function midpoint(bid, ask) {
  return bid && ask ? spell((units(ask[0]) + units(bid[0])) / 2n) : null;
}

/** With thousands separated, and zeros added up to `least` decimals. No digit is ever dropped. */
export function padded(text, least) {
  const [whole, fraction = ""] = text.split(".");
  const tail = fraction.padEnd(least, "0");
  return whole.replace(/\B(?=(\d{3})+$)/g, ",") + (tail && `.${tail}`);
}

/** Halves go away from zero. */
export function rounded(text, decimals) {
  const amount = units(text);
  const step = 10n ** BigInt(PLACES - decimals);
  return spell(((amount + (amount < 0n ? -step : step) / 2n) / step) * step);
}

export function percent(text) {
  return `${padded(rounded(spell(units(text) * 100n), 2), 2)}%`;
}
