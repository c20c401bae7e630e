// Light or dark: the system's choice, until the visitor makes one.

const KEY = "polybus-theme";
const root = document.documentElement;

/** A browser that blocks site data throws on any use of its storage. */
function stored(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

export function restoreTheme() {
  root.dataset.theme = stored((storage) => storage.getItem(KEY)) ?? "";
}

export function toggleTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = next === system ? "" : next;
  stored((storage) => storage.setItem(KEY, root.dataset.theme));
}
