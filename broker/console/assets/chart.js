// A line chart of the last five minutes.

import { h, legend, svg } from "./dom.js";

const HEIGHT = 150, LEFT = 66, TOP = 8, BOTTOM = 20;
const MAX_SPAN_MS = 300_000, MIN_SPAN_MS = 60_000;

// The top of the axis: 2, 4, 6, 8 or 10 times a power of ten, in the unit that the labels will use.
function ceiling(value, base) {
  const unit = base ** Math.floor(Math.log(Math.max(value, 1)) / Math.log(base));
  const step = 10 ** Math.floor(Math.log10(Math.max(value / unit, 1)));
  return Math.max(2, Math.ceil(value / unit / step / 2) * 2) * step * unit;
}

// `points` have `time_ms` and a value under each field of `series`, which is a list of [field, name].
export function chart(points, series, format, { width = 520, base = 1000 } = {}) {
  const end = points.at(-1)?.time_ms ?? 0;
  const shown = points.filter((point) => end - point.time_ms <= MAX_SPAN_MS);
  const spanMs = Math.max(1, Math.ceil((end - (shown[0]?.time_ms ?? end)) / MIN_SPAN_MS)) * MIN_SPAN_MS;
  const top = ceiling(Math.max(0, ...shown.flatMap((point) => series.map(([field]) => point[field]))), base);
  const x = (time) => width - ((end - time) / spanMs) * (width - LEFT);
  const y = (value) => HEIGHT - BOTTOM - (value / top) * (HEIGHT - BOTTOM - TOP);
  const grid = [0, top / 2, top].map((value) => [
    svg("line", { x1: LEFT, x2: width, y1: y(value), y2: y(value) }),
    svg("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  const lines = shown.length > 1 && series.map(([field], index) => {
    const path = shown.map((point) => `${x(point.time_ms).toFixed(1)},${y(point[field]).toFixed(1)}`).join(" ");
    return svg("g", { class: `series-${index}` },
      svg("polygon", { points: `${x(shown[0].time_ms)},${y(0)} ${path} ${width},${y(0)}` }),
      svg("polyline", { points: path }));
  });
  return h("div", {},
    svg("svg", { class: "chart", viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": "Recent values" }, grid, lines,
      svg("text", { x: LEFT, y: HEIGHT - 3 }, `${spanMs / 60_000} min ago`),
      svg("text", { x: width, y: HEIGHT - 3, "text-anchor": "end" }, "now")),
    legend(...series.map(([field, name], i) => [`series-${i}`, name, h("b", {}, format(shown.at(-1)?.[field] ?? 0))])));
}
