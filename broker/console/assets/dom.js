// Building the page. Strings only ever become text nodes or attribute values, so nothing from the cluster can be markup.

const SVG = "http://www.w3.org/2000/svg";
const ROWS_SHOWN = 100;
const expanded = new Set();

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false));
  return element;
}

export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);
export const span = (kind, ...children) => h("span", { class: kind }, children);
export const route = (...parts) => "#/" + parts.map(encodeURIComponent).join("/");
export const link = (text, ...parts) => h("a", { href: route(...parts) }, text);
export const card = (title, ...children) => h("section", { class: "card" }, title && h("h2", {}, title), children);
export const legend = (...entries) =>
  h("div", { class: "legend" }, entries.map(([kind, ...text]) => h("span", {}, h("i", { class: kind }), text)));

export const figures = (...entries) =>
  h("div", { class: "figures" }, entries.map(([name, value]) =>
    h("div", { class: "card figure" }, span("faint", name), h("b", {}, value))));

export const notice = (kind, title, lines = []) =>
  h("section", { class: `card notice ${kind}` }, h("b", {}, title),
    lines.length > 0 && h("ul", {}, lines.map((line) => h("li", {}, line))));

// A column whose name starts with "#" holds numbers. A long table is cut until its reader asks for all of it.
export function table(columns, items, toRow, ifEmpty = "None.") {
  if (!items.length) return span("faint", ifEmpty);
  const id = location.hash + columns.join();
  const kind = (index) => (columns[index].startsWith("#") ? "number" : undefined);
  const shown = expanded.has(id) ? items : items.slice(0, ROWS_SHOWN);
  const holder = h("div", {},
    h("table", {},
      h("thead", {}, h("tr", {}, columns.map((name, index) => h("th", { class: kind(index) }, name.replace("#", ""))))),
      h("tbody", {}, shown.map((item) => h("tr", {}, toRow(item).map((cell, i) => h("td", { class: kind(i) }, cell)))))),
    shown.length < items.length && h("button", {
      class: "more",
      click() {
        expanded.add(id);
        holder.replaceWith(table(columns, items, toRow));
      },
    }, `Show all ${items.length.toLocaleString("en")}`));
  return holder;
}
