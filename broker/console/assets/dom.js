// The pieces of a page. Strings only ever become text nodes or attribute values, so nothing from the cluster is markup.

import { h } from "./preact.js";
import { route } from "./place.js";

export { h };
export const span = (kind, ...children) => h("span", { class: kind }, ...children);
export const link = (text, ...parts) => h("a", { href: route(parts) }, text);
export const card = (title, ...children) => h("section", { class: "card" }, title && h("h2", null, title), ...children);
export const state = (kind, text) => span(`state ${kind}`, text);
export const known = (value, format) => (value === undefined || value === null ? span("faint", "unknown") : format(value));
export const joined = (items) => items.map((item, index) => [index ? ", " : "", item]);
export const legend = (...entries) =>
  h("div", { class: "legend" }, entries.map(([kind, ...text]) => h("span", null, h("i", { class: kind }), ...text)));

export const figures = (...entries) =>
  h("div", { class: "figures" }, entries.map(([name, value]) =>
    h("div", { class: "card figure" }, span("faint", name), h("b", null, value))));

export const notice = (kind, title, lines = []) =>
  h("section", { class: `card notice ${kind}` }, h("b", null, title),
    lines.length > 0 && h("ul", null, lines.map((line) => h("li", null, line))));

// What a user may paste into a shell, whatever the names hold.
export const quoted = (word) => (/^[\w@%+=:,./][\w@%+=:,./-]*$/.test(word) ? word : `'${String(word).replaceAll("'", "'\\''")}'`);
export const command = (words, ...names) => h("code", null,
  ["skidway", words, ...(names.some((name) => name[0] === "-") ? ["--"] : []), ...names.map(quoted)].join(" "));
export const actions = (...entries) =>
  card("From the command line", h("dl", null, entries.map(([purpose, code]) => [h("dt", null, purpose), h("dd", null, code)])));

export function refusal(error, what) {
  if (error.status === 403) return notice("warn", `You may not see ${what}`, [error.message]);
  return notice("bad", error.status === 404 ? "Not found" : `Cannot show ${what}`, [error.message]);
}

// A feed's data as `view` shows it, or else why there is none.
export function shown(feed, what, view) {
  if (feed.data !== undefined) return view(feed.data);
  return feed.error ? refusal(feed.error, what) : h("p", { class: "faint" }, "Loading…");
}
