// The markets that this browser has starred. A window stands for its whole series.

const KEY = "polybus.watchlist";
const nameOf = (row) => row.series ?? row.market;

function stored() {
  try {
    return new Set(JSON.parse(localStorage.getItem(KEY)));
  } catch {
    return new Set();
  }
}

export const watchlist = {
  names: stored(),
  has: (row) => watchlist.names.has(nameOf(row)),
  toggle(row) {
    const names = new Set(watchlist.names);
    if (!names.delete(nameOf(row))) names.add(nameOf(row));
    watchlist.names = names;
    try {
      localStorage.setItem(KEY, JSON.stringify([...names]));
    } catch {
      // Without storage it lasts as long as the page.
    }
  },
};

addEventListener("storage", () => (watchlist.names = stored()));
