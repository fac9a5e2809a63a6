// One record, whole, with its parts to copy or download.

import { laidOut, preview, toBytes } from "./content.js";
import { card, figures, h, link, notice, shown, span } from "./dom.js";
import { Feed } from "./feed.js";
import { bytes, number, timestamp, zoneAt } from "./format.js";
import { redraw, route } from "./place.js";
import { searchStep } from "./search.js";

// A browser takes seconds to lay out much more.
const AT_FIRST_BYTES = 256 * 1024;

function download(data, name) {
  const href = URL.createObjectURL(new Blob([data], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

class Part {
  #copied = false;

  constructor(title, base64, fileName) {
    Object.assign(this, { title, fileName, data: base64 === undefined ? undefined : toBytes(base64) });
    this.#show(AT_FIRST_BYTES);
  }

  #show(limit) {
    Object.assign(this, { limit }, this.data && laidOut(this.data, limit));
  }

  // Text as it is stored, not as it is laid out. Over plain HTTP there is no clipboard, so what is shown gets selected.
  async #copy(event) {
    if (!navigator.clipboard) return getSelection().selectAllChildren(event.target.closest("section").querySelector("pre"));
    const isHex = this.kind === "hex", hex = () => Array.from(this.data, (byte) => byte.toString(16).padStart(2, "0")).join("");
    await navigator.clipboard.writeText(isHex ? hex() : new TextDecoder("utf-8", { ignoreBOM: true }).decode(this.data));
    this.#copied = true;
    redraw();
  }

  view() {
    const { title, data, kind, limit } = this, name = title.toLowerCase();
    if (!data?.length) return card(title, span("tag", data ? "empty" : "null"));
    return h("section", { class: `card whole ${kind}`, id: name },
      h("div", { class: "heading" }, h("h2", null, title, span("tag", `${kind}, ${bytes(data.length)}`)), h("div", { class: "pager" },
        h("button", { "aria-label": `Copy the ${name}`, onClick: (event) => this.#copy(event) }, this.#copied ? "Copied" : navigator.clipboard ? "Copy" : "Select"),
        h("button", { "aria-label": `Download the ${name}`, onClick: () => download(data, `${this.fileName}.${name}`) }, "Download"))),
      h("pre", { tabIndex: 0 }, this.text),
      data.length > limit && h("button", { class: "more", onClick: () => (this.#show(Infinity), redraw()) }, `Show the other ${bytes(data.length - limit)}`));
  }
}

export function recordPage(topic, partition, offset) {
  const request = () => ({ topic, partitions: [Number(partition)], start: { offset }, until: { offset: String(BigInt(offset) + 1n) } });
  const feed = new Feed(async (last) => {
    // A record never changes, so later rounds only ask whether it is still there, and in the same topic.
    let [step, cpuMs] = await searchStep({ ...request(), previewBytes: last?.record ? 1 : 0 });
    if (last?.record && step.records.length) {
      if (step.topicId === last.topicId && step.records[0].record.timestampMs === last.record.timestampMs) return [last, cpuMs];
      [step, cpuMs] = await searchStep(request());
    }
    if (step.failures.length) throw new Error(step.failures[0]);
    const record = step.records[0]?.record, file = `${topic}-${partition}-${offset}`;
    if (!record) return [{}, cpuMs];
    return [{ record, topicId: step.topicId, parts: [new Part("Key", record.key, file), new Part("Value", record.value, file)] }, cpuMs];
  });
  const details = ({ record, parts }) => (!record ? notice("warn", "There is no record at this offset",
    ["It was deleted, compacted away or aborted, or has not been committed yet."]) : [
    figures(["Partition", partition], ["Offset", number(record.offset)], [`Time (UTC${zoneAt(record.timestampMs)})`, span("small", timestamp(record.timestampMs))]),
    parts.map((part) => part.view()),
    card("Headers", record.headers.length ? h("dl", { id: "headers" }, record.headers.map(({ name, value }) =>
      [h("dt", { class: "mono" }, name), h("dd", null, preview(value, 0))])) : span("faint", "None.")),
  ]);
  const view = () => [
    h("div", { class: "heading" }, h("h1", null, "A record of ", link(topic, "topics", topic)),
      h("a", { class: "button", href: route(["topics", topic, "records", partition], { from: offset, order: "oldest" }) }, "Browse from here")),
    shown(feed, "this record", details),
  ];
  return { title: `${topic} ${partition} at ${offset}`, feeds: [feed], view };
}
