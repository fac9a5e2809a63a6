// Finding records in a topic, and following it live. It involves no group.

import { preview } from "./content.js";
import { card, h, link, notice, quoted, refusal, shown, span } from "./dom.js";
import { Feed } from "./feed.js";
import { count, number, timestamp, zoneAt } from "./format.js";
import { redraw, route } from "./place.js";
import { pinned, requestFor, Search, searchStep } from "./search.js";

const LIVE_ROWS = 200, SEARCHES_KEPT = 10;
// By address, so that Back shows the very records that were there.
const kept = new Map();

function list(topic, records) {
  const row = ({ partition, record, valueBytes, cut }) => h("tr", { key: `${partition} ${record.offset}` },
    h("td", { class: "nowrap" }, link(`${partition} at ${number(record.offset)}`, "topics", topic, "records", partition, record.offset)),
    h("td", { class: "mono nowrap" }, timestamp(record.timestampMs)),
    h("td", { "data-label": "Key" }, preview(record.key, 0, cut)),
    h("td", null, preview(record.value, valueBytes), record.headers.length > 0 && span("tag", cut ? "headers" : count(record.headers.length, "header"))));
  return records.length > 0 && h("table", { class: "records" },
    h("thead", null, h("tr", null, ["Partition and offset", `Time (UTC${zoneAt(Date.now())})`, "Key", "Value"].map((name) => h("th", { scope: "col" }, name)))),
    h("tbody", null, records.map(row)));
}

function form(topic, options, fail) {
  async function submit(event) {
    event.preventDefault();
    const typed = Object.fromEntries(new FormData(event.target)), live = event.submitter?.name === "follow" ? 1 : undefined;
    try {
      const [from, until] = live ? [] : await Promise.all([typed.from, typed.until].map((text) => pinned(text.trim())));
      const order = typed.order === "oldest" && !live ? "oldest" : undefined;
      const address = route(["topics", topic, "records"], { ...typed, partition: typed.partition.trim(), from, until, order, live });
      if (address !== location.hash) return void (location.hash = address);
      history.replaceState(null, ""); // The same search again, and not its old results.
      dispatchEvent(new HashChangeEvent("hashchange"));
    } catch (error) {
      fail(error);
    }
  }
  const field = (label, name, placeholder) =>
    h("label", { class: name }, label, h("input", { name, placeholder, defaultValue: options[name] ?? "", autocapitalize: "none", spellcheck: false }));
  return h("form", { class: "card controls", onSubmit: submit },
    field("Value contains", "contains"), field("Key is", "key"), field("Header", "header", "name or name=value"),
    field("Partition", "partition", "all"), field("From", "from", "offset, or 2h ago"), field("Until", "until", "offset or time"),
    h("label", null, "Order", h("select", { name: "order" }, h("option", { value: "newest" }, "Newest first"),
      h("option", { value: "oldest", defaultSelected: options.order === "oldest" }, "Oldest first"))),
    h("button", { class: "primary" }, "Search"),
    options.live ? h("a", { class: "button", href: route(["topics", topic, "records"], { ...options, live: undefined }) }, "Stop following")
      : h("button", { name: "follow" }, "Follow live"));
}

const unreadable = (step) => step?.failedPartitions > 0 && notice("warn", `${count(step.failedPartitions, "partition")} could not be searched`, step.failures);

function results(topic, options, search) {
  const { step, records, searched } = search, whole = searched + Number(step?.remainingOffsets ?? 0);
  const found = `${count(records.length, "record")} found in ${count(searched, "offset")}`;
  const status = search.isRunning
    ? [h("progress", { max: whole || 1, value: searched }), `Searching: ${found}${step ? ` of ${number(whole)}` : ""}.`,
      h("button", { key: "act", onClick: () => search.cancel() }, "Cancel")]
    : !search.isFinished ? [`Stopped: ${found}${step ? ` of ${number(whole)}` : ""}.`, h("button", { key: "act", onClick: () => search.run() }, "Search on")]
    : step.done ? (records.length ? `${found}. There are no more.` : options.at ? "There are no more." : `No record matches, in ${count(searched, "offset")}.`) : `${found}.`;
  const to = (text, at) => h("a", { class: "button", href: route(["topics", topic, "records"], { ...options, at }) }, text);
  return [
    search.error && refusal(search.error, "these records"),
    unreadable(step),
    search.deleted > 0 && notice("warn", `${count(search.deleted, "offset")} were deleted before the search got to them`),
    !(search.error?.status < 500) && card(null, h("div", { class: "progress", role: "status" }, status), list(topic, records),
      h("div", { class: "pager" }, options.at && to("First page"), search.isFinished && !step.done && to(options.order === "oldest" ? "Later" : "Earlier", step.cursor))),
  ];
}

// Each round takes the newest matches since the last, so a busy topic costs no more than a quiet one.
const liveFeed = (topic, options) => new Feed(async (last) => {
  const request = await requestFor(topic, { ...options, from: "", until: "", order: "newest" });
  const [step, cpuMs] = await searchStep(request, last?.step.cursor, { newer: true });
  const records = [...step.records, ...(last?.records ?? [])].slice(0, LIVE_ROWS);
  return [{ step, records, hasGaps: last && (last.hasGaps || !step.done || step.failedPartitions > 0) }, cpuMs];
}, 5000);

const followed = (topic) => ({ step, records, hasGaps }) => [
  unreadable(step),
  card(null, h("div", { class: "progress", role: "status" }, span("state good", "Following"),
    hasGaps ? "Some records are left out: they came faster than they could be shown, or a read failed." : records.length ? "" : "No record matches yet."), list(topic, records)),
];

function asCommand(topic, { partition, key, contains, header, from, until, live }) {
  const flags = Object.entries({ partition, key, contains, header, from, until }).filter(([, value]) => value);
  const words = flags.map(([name, value]) => `--${name}=${quoted(value)}`);
  return h("p", { class: "faint" }, "The same from the command line: ",
    h("code", null, ["skidway consume", ...words, contains && "--ignore-case", live ? "--last 10" : "--to-end", topic[0] === "-" && "--", quoted(topic)].filter(Boolean).join(" ")));
}

export function recordsPage(topic, options) {
  let mistake;
  const address = location.hash;
  const feed = options.live ? liveFeed(topic, options) : (history.state && kept.get(address)) || new Search(() => requestFor(topic, options), options.at);
  function leave() {
    if (options.live) return;
    feed.cancel();
    if (feed.isFinished && !feed.error) kept.set(address, feed);
    if (kept.size > SEARCHES_KEPT) kept.delete(kept.keys().next().value);
  }
  const view = () => [
    h("h1", null, "Records of ", link(topic, "topics", topic)),
    form(topic, options, (error) => ((mistake = error), redraw())),
    mistake && notice("bad", "The search was not understood", [mistake.message]),
    options.live ? shown(feed, "these records", followed(topic)) : results(topic, options, feed),
    asCommand(topic, options),
  ];
  return { title: `Records of ${topic}`, feeds: [feed], view, leave };
}
