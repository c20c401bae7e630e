// Replies of the HTTP API, asked for again for as long as a view draws them.

import { redraw } from "./dom.js";

const TIMEOUT_MS = 120_000;
const FORGET_MS = 60_000;
const kept = new Map();

/** The latest reply, which may be an error, or null before the first. */
export function polled(path, everySecs) {
  const now = performance.now();
  for (const [other, { drawnAt }] of kept) if (now - drawnAt > FORGET_MS) kept.delete(other);
  if (!kept.has(path)) kept.set(path, { reply: null, dueAt: 0 });
  const entry = kept.get(path);
  entry.drawnAt = now;
  if (now >= entry.dueAt) refresh(path, entry, everySecs);
  return entry.reply;
}

async function refresh(path, entry, everySecs) {
  entry.dueAt = Infinity;
  try {
    entry.reply = await (await fetch(`api/v1/${path}`, { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
  } catch {
    entry.reply = { error: "the gateway does not answer" };
  }
  entry.dueAt = performance.now() + 1000 * everySecs;
  redraw();
}
