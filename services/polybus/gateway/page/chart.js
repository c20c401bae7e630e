// What the charts share: their size, scales, axes and the pointer.

import { h, redraw } from "./dom.js";
import { clock } from "./format.js";

const MARGIN = { left: 10, right: 46, top: 10, bottom: 20 };
const STEPS_SECS = [5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600];

/** Round values between `low` and `high`, about `wanted` of them, at least `finest` apart. */
export function ticks(low, high, wanted, finest = 0) {
  const rough = Math.max((high - low) / wanted, finest);
  const power = 10 ** Math.floor(Math.log10(rough) + 1e-9);
  return multiples(low, high, power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999));
}

/** Round times with their labels, at most `room` of them. */
export function timeTicks(start, end, room) {
  const stepSecs = STEPS_SECS.find((secs) => secs * 1000 * room >= end - start) ?? (end - start) / 4000;
  return multiples(start, end, stepSecs * 1000).map((ms) => [ms, clock(ms).slice(0, stepSecs < 60 ? 8 : 5)]);
}

export function multiples(low, high, step) {
  const first = Math.ceil(low / step - 1e-9);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, at) => (first + at) * step);
}

export class Chart {
  #name;
  #pointer = null;

  /** `name` is that of its card. */
  constructor(name) {
    this.#name = name;
  }

  /** Sets the ranges of the axes. The size is the one that the style sheet gave the last drawing. */
  scale([x0, x1], [y0, y1], labelWidth = MARGIN.right) {
    const box = document.querySelector(`.${this.#name} svg`)?.getBoundingClientRect();
    this.measured = Boolean(box);
    if (!box) redraw();
    this.left = MARGIN.left;
    this.top = MARGIN.top;
    this.right = (box?.width ?? 400) - labelWidth;
    this.bottom = (box?.height ?? 200) - MARGIN.bottom;
    const width = this.right - this.left;
    this.x = (value) => +(this.left + ((value - x0) / (x1 - x0)) * width).toFixed(1);
    this.y = (value) => +(this.bottom - ((value - y0) / (y1 - y0)) * (this.bottom - this.top)).toFixed(1);
    const share = this.#pointer === null ? -1 : (this.#pointer - this.left) / width;
    /** The value on the horizontal axis that the pointer is at. */
    this.pointed = share >= 0 && share <= 1 ? x0 + share * (x1 - x0) : null;
    /** How many labels fit on each axis. */
    this.room = { x: Math.max(2, width / 80), y: Math.max(2, (this.bottom - this.top) / 36) };
  }

  /** Ticks are `[value, label]`. */
  svg(label, xTicks, yTicks, ...marks) {
    const { left, right, top, bottom, x, y, pointed } = this;
    const point = (at) => {
      this.#pointer = at;
      redraw();
    };
    const props = {
      role: "img",
      "aria-label": label,
      onpointermove: (event) => point(event.clientX - event.currentTarget.getBoundingClientRect().left),
      onpointerleave: () => point(null),
    };
    const inside = xTicks.filter(([value]) => x(value) > left + 14);
    return h("svg.chart.priced", props, this.measured && [
      h("path.rule", { d: yTicks.map(([value]) => `M${left} ${Math.round(y(value)) + 0.5}H${right}`).join("") }),
      h("g", yTicks.map(([value, text]) => h("text", { x: right + 6, y: y(value) + 4 }, text))),
      h("g.below", inside.map(([value, text]) => h("text", { x: x(value), y: bottom + 14 }, text))),
      h("g", marks),
      pointed !== null && h("path.pointer", { d: `M${x(pointed)} ${top}V${bottom}` }),
    ]);
  }
}
