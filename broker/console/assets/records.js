// Browsing one partition. It reads with Fetch, which involves no group.

import { call } from "./api.js";
import { card, h, notice, route, span, table } from "./dom.js";
import { content, number, timestamp } from "./format.js";

const PAGE = 50;

function shown(base64) {
  const { tag, text } = content(base64);
  return [tag && span("tag", tag), text && h("pre", {}, text)];
}

const row = (record) => [
  number(record.offset), span("mono nowrap", timestamp(record.timestampMs)), shown(record.key),
  record.headers.map(({ name, value }) => {
    const { tag, text } = content(value);
    return h("pre", {}, span("faint", `${name}: `), tag && span("tag", tag), text);
  }),
  shown(record.value),
];

// The controls are built once, so that typing in them is never interrupted. Returns them, and what refreshes the list.
export async function records(name, partitionText, refreshNow) {
  const partition = Number(partitionText), where = { topic: name, partition };
  const { topic } = await call("DescribeTopic", { name });
  const list = h("div", { class: "records" });
  let wanted = "", following = false, listed = [], next = 0;

  const from = h("input", { id: "from", size: 34, placeholder: "an offset, or a time: 2026-01-31 12:00",
    keydown: (event) => event.key === "Enter" && go(from.value) });
  const follow = h("button", { "aria-pressed": "false", click: () => go("", !following) }, "Follow live");
  function go(place, live = false) {
    [wanted, following] = [String(place).trim(), live];
    follow.setAttribute("aria-pressed", live);
    refreshNow();
  }

  async function offsets(timestampMs) {
    const [found] = (await call("ListOffsets", { queries: [{ ...where, timestampMs }] })).results;
    if (found.error) throw new Error(found.error.message);
    return { start: Number(found.logStartOffset), end: Number(found.highWatermark), found: found.offset };
  }

  async function locate(place, start, end) {
    if (place === "") return Math.max(start, end - PAGE);
    if (/^\d[\d,]*$/.test(place)) return Math.min(end, Math.max(start, Number(place.replaceAll(",", ""))));
    const zoned = /(z|\d:\d\d(\.\d+)?\s*[+-]\d\d:?\d\d)$/i.test(place) || !place.includes(":");
    const time = /^\d{4}-\d\d-\d\d/.test(place) ? Date.parse(place.replace(" ", "T") + (zoned ? "" : "Z")) : NaN;
    return Number.isNaN(time) ? null : Number((await offsets(time)).found ?? end);
  }

  async function refresh() {
    const place = wanted;
    if (place === null && !following) return;
    const { start, end } = await offsets();
    const offset = place === null ? Math.max(next, start, end - PAGE) : await locate(place, start, end);
    if (offset === null) {
      wanted = null;
      list.replaceChildren(notice("bad", `"${place}" is neither an offset nor a time`, ["Write 1200, or 2026-01-31 12:00 for UTC."]));
      return;
    }
    if (place === null && offset >= end) return;
    const reply = await call("Fetch", { ...where, offset, maxRecords: PAGE });
    if (place !== wanted) return;
    listed = [...(place === null ? listed : []), ...reply.records].slice(-PAGE);
    [wanted, next] = [null, Number(reply.nextOffset)];
    const step = (text, target) => h("button", { class: "more", click: () => go(target) }, text);
    list.replaceChildren(card(`The log runs from offset ${number(start)} to ${number(Math.max(end, next))}` + (following ? "; newest first" : ""),
      table(["#Offset", "Time (UTC)", "Key", "Headers", "Value"], following ? listed.toReversed() : listed, row, "No records here."),
      !following && h("div", { class: "controls" },
        offset > start && step("Earlier", Math.max(start, offset - PAGE)), next < end && step("Later", next))));
  }

  const chooser = h("select", { change: () => (location.hash = route("topics", name, "records", chooser.value)) },
    topic.partitions.map((p) => h("option", { selected: p.partition === partition ? "" : undefined }, p.partition)));
  const controls = card(null, h("div", { class: "controls" }, h("label", {}, "Partition", chooser), h("label", {}, "From", from),
    h("button", { click: () => go(from.value) }, "Show"), h("button", { click: () => go(0) }, "Oldest"),
    h("button", { click: () => go("") }, "Newest"), follow));
  return { elements: [h("h1", {}, `Records of ${name}`), controls, list], refresh };
}
