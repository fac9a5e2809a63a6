// A list that can be filtered and sorted. Its filter, order and length are in the address bar, under its id.

import { h, span } from "./dom.js";
import { number } from "./format.js";
import { adjust, place } from "./place.js";

const ROWS = 100;
const collator = new Intl.Collator("en", { numeric: true });
const isUnknown = (value) => value === undefined || value === null;

// `value` gives the text or number to filter and sort by, and `cell` what to show. A name with a "#" holds numbers.
export const column = (name, value, cell = value) => ({ name: name.replace("#", ""), kind: name[0] === "#" ? "number" : undefined, value, cell });

function sorted(items, { value, kind }, direction) {
  const compare = kind ? (a, b) => a - b : collator.compare;
  return items.map((item) => [value(item), item])
    .sort(([a], [b]) => (isUnknown(a) || isUnknown(b) ? isUnknown(a) - isUnknown(b) : direction * compare(a, b)))
    .map(([, item]) => item);
}

// The first column's value must differ from row to row, unless `key` gives one that does.
export function table(id, columns, items, { empty = "None.", key = columns[0].value } = {}) {
  const { [`${id}.filter`]: filter = "", [`${id}.sort`]: order = "", [`${id}.rows`]: rows } = place().options;
  if (!items.length && !filter) return span("faint", empty);
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  const text = (item) => columns.map(({ value }) => value?.(item) ?? "").join("\n").toLowerCase();
  let listed = words.length ? items.filter((item) => ((all) => words.every((word) => all.includes(word)))(text(item))) : items;
  const by = columns.find(({ name, value }) => value && name === order.replace(/^-/, "")), direction = order[0] === "-" ? -1 : 1;
  if (by) listed = sorted(listed, by, direction);
  const limit = Number(rows) || ROWS;
  const heading = (each) => h("th", { class: each.kind, scope: "col", "aria-sort": each === by ? (direction > 0 ? "ascending" : "descending") : undefined },
    !each.value ? each.name : h("button", {
      onClick: () => adjust({ [`${id}.sort`]: (each === by ? direction > 0 : each.kind) ? `-${each.name}` : each.name }),
    }, each.name));
  return h("div", { class: "list", id },
    h("div", { class: "filter" },
      h("input", { type: "search", "aria-label": `Filter ${id}`, placeholder: "Filter", value: filter,
        onInput: (event) => adjust({ [`${id}.filter`]: event.target.value }) }),
      span("faint", words.length ? `${number(listed.length)} of ${number(items.length)}` : items.length > 10 && number(items.length))),
    h("div", { class: "scroller" }, h("table", null,
      h("thead", null, h("tr", null, columns.map(heading))),
      h("tbody", null, listed.slice(0, limit).map((item) =>
        h("tr", { key: key(item) }, columns.map((each) => h("td", { class: each.kind }, each.cell(item)))))))),
    listed.length > limit && h("button", { class: "more", onClick: () => adjust({ [`${id}.rows`]: limit + 5 * ROWS }) },
      `Show ${number(Math.min(5 * ROWS, listed.length - limit))} more`));
}
