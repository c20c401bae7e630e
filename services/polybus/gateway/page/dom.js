// Describes elements, and changes the document only where it differs, so focus, hover and selection survive a redraw.
// Text only ever becomes a text node or an attribute's value.

const SVG = "http://www.w3.org/2000/svg";
const HIDDEN = /[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu;
const drawn = new WeakMap();

/** Asks for the whole page to be drawn again. */
export const redraw = () => dispatchEvent(new Event("redraw"));

/** Spells out the characters that would reorder or hide the text around them. */
export function plain(text) {
  return String(text).replace(HIDDEN, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** `h("td.num", {title}, ...children)`. Besides attributes there are `key`, `onclick`, and `vars` for CSS variables. */
export function h(name, ...rest) {
  const [tag, ...classes] = name.split(".");
  const first = rest[0];
  const props = first?.constructor === Object && !first.children ? { ...rest.shift() } : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return { tag: tag || "div", props, children: rest };
}

/** Makes the children of `parent` what `content` describes. */
export function draw(parent, ...content) {
  const wanted = content.flat(Infinity).filter((each) => each || each === 0);
  const keys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  for (const node of [...parent.childNodes]) {
    const key = keyOf(drawn.get(node));
    if (key === undefined) continue;
    if (keys.has(key)) keyed.set(key, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const each of wanted) {
    const node = keyed.get(keyOf(each)) ?? (fits(next, each) ? next : create(parent, each));
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    update(node, each);
  }
  while (next) {
    const spare = next;
    next = next.nextSibling;
    spare.remove();
  }
}

function keyOf(each) {
  return each?.props?.key;
}

function fits(node, each) {
  if (!each.tag) return node?.nodeType === Node.TEXT_NODE;
  return node?.localName === each.tag && keyOf(drawn.get(node)) === keyOf(each);
}

function create(parent, { tag }) {
  if (!tag) return document.createTextNode("");
  const drawing = tag === "svg" || parent.namespaceURI === SVG;
  return drawing ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

function update(node, each) {
  const before = drawn.get(node);
  if (before === each) return;
  drawn.set(node, each);
  if (!each.tag) {
    node.data = plain(each);
    return;
  }
  for (const name in { ...before?.props, ...each.props }) {
    if (name !== "key" && each.props[name] !== before?.props[name]) set(node, name, each.props[name]);
  }
  draw(node, each.children);
}

function set(node, name, value) {
  if (name.startsWith("on")) node[name] = value ?? null;
  else if (name === "vars") node.style.cssText = Object.entries(value ?? {}).map(([k, v]) => `--${k}:${v}`).join(";");
  else if (value === null || value === undefined) node.removeAttribute(name);
  else node.setAttribute(name, plain(value));
}
