// Line charts of the last five minutes, and the trend of a figure.

import { h, legend, span } from "./dom.js";
import { brief } from "./format.js";

const HEIGHT = 150, LEFT = 66, TOP = 8, BOTTOM = 20;
const MAX_SPAN_MS = 300_000, MIN_SPAN_MS = 60_000;
const TREND_MS = 60_000;

// The top of the axis: 2, 4, 6, 8 or 10 times a power of ten, in the unit that the labels will use.
function ceiling(value, base) {
  const unit = base ** Math.floor(Math.log(Math.max(value, 1)) / Math.log(base));
  const step = 10 ** Math.floor(Math.log10(Math.max(value / unit, 1)));
  return Math.max(2, Math.ceil(value / unit / step / 2) * 2) * step * unit;
}

// `points` have `time_ms` and a value under each field of `series`, which is a list of [field, name].
export function chart(points, series, format, { width = 520, base = 1000 } = {}) {
  width = Math.min(width, innerWidth - 60); // Or the labels would shrink with it.
  const end = points.at(-1)?.time_ms ?? 0;
  const shown = points.filter((point) => end - point.time_ms <= MAX_SPAN_MS);
  const spanMs = Math.max(1, Math.ceil((end - (shown[0]?.time_ms ?? end)) / MIN_SPAN_MS)) * MIN_SPAN_MS;
  const top = ceiling(Math.max(0, ...shown.flatMap((point) => series.map(([field]) => point[field]))), base);
  const x = (time) => width - ((end - time) / spanMs) * (width - LEFT);
  const y = (value) => HEIGHT - BOTTOM - (value / top) * (HEIGHT - BOTTOM - TOP);
  const grid = [0, top / 2, top].map((value) => [
    h("line", { x1: LEFT, x2: width, y1: y(value), y2: y(value) }),
    h("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  const lines = shown.length > 1 && series.map(([field], index) => {
    const path = shown.map((point) => `${x(point.time_ms).toFixed(1)},${y(point[field]).toFixed(1)}`).join(" ");
    return h("g", { class: `series-${index}` },
      h("polygon", { points: `${x(shown[0].time_ms)},${y(0)} ${path} ${width},${y(0)}` }),
      h("polyline", { points: path }));
  });
  return h("div", null,
    h("svg", { class: "chart", viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": "Recent values" }, grid, lines,
      h("text", { x: LEFT, y: HEIGHT - 3 }, `${spanMs / 60_000} min earlier`),
      h("text", { x: width, y: HEIGHT - 3, "text-anchor": "end" }, "latest")),
    legend(...series.map(([field, name], i) => [`series-${i}`, name, h("b", null, shown.length ? format(shown.at(-1)[field]) : "unknown")])));
}

// The recent values of some figures, by key. Those that are unknown are left out, and those that are gone forgotten.
export class Histories {
  #points = new Map();

  note(entries) {
    const time_ms = Date.now();
    this.#points = new Map(entries.map(([key, value]) => [key, [
      ...this.of(key).filter((point) => time_ms - point.time_ms <= MAX_SPAN_MS),
      ...(value === undefined ? [] : [{ time_ms, value: Number(value) }]),
    ]]));
  }

  of = (key) => this.#points.get(key) ?? [];

  // The change in a second, over about the last minute.
  rate(key) {
    const points = this.of(key), last = points.at(-1);
    if (points.length < 2) return undefined;
    const first = points.findLast((point) => last.time_ms - point.time_ms >= TREND_MS) ?? points[0];
    return (1000 * (last.value - first.value)) / (last.time_ms - first.time_ms);
  }

  trend(key) {
    const rate = this.rate(key) && Math.round(10 * this.rate(key)) / 10, values = this.of(key).slice(-30).map((point) => point.value);
    if (rate === undefined) return span("faint", "measuring");
    const top = Math.max(1, ...values), line = values.map((value, i) => `${(60 * i) / (values.length - 1)},${15 - (14 * value) / top}`);
    return span(`trend ${rate > 0 ? "warn" : rate < 0 ? "good" : "faint"}`, rate ? `${rate > 0 ? "+" : "−"}${brief(Math.abs(rate))}/s` : "steady",
      h("svg", { viewBox: "0 0 60 16", "aria-hidden": "true" }, h("polyline", { points: line.join(" ") })));
  }
}
