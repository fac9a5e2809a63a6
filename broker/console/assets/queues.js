// The work queues, and one queue: its counts, the keys that are stuck, and its dead letters with their errors.

import { asText, preview, toBase64, toBytes } from "./content.js";
import { actions, card, command, figures, h, joined, known, link, notice, shown, span, state } from "./dom.js";
import { Feed } from "./feed.js";
import { count, duration, enumName, number, timestamp } from "./format.js";
import { route } from "./place.js";
import { searchStep } from "./search.js";
import { column, table } from "./table.js";

const LETTERS = 20, LETTER_BYTES = 4096;
const QUEUE_HEADER = "__dlq.errors.group";

const health = (queue) => (queue.stoppedPartitions || queue.deadLetterTrouble ? ["bad", "stuck"]
  : queue.paused ? ["warn", "paused"] : queue.workers ? ["good", "running"] : [queue.counts.ready > 0 ? "warn" : "faint", "no workers"]);
const counted = (title, value) => column(title, value, (item) => known(value(item), number));
const ready = (item) => (item.error ? undefined : item.counts.ready);
const counts = [counted("#Ready", ready), counted("#Leased", (q) => q.counts.leased), counted("#Waiting", (q) => q.counts.waiting)];
const oldest = column("#Oldest", (q) => q.oldestAgeSeconds, (q) => known(q.oldestAgeSeconds, duration));
const topicLinks = (queue) => joined(queue.settings.topics.map((topic) => link(topic, "topics", topic)));

export function queuesPage() {
  const feed = Feed.of("ListQueues");
  const list = ({ queues }) => card(null, table("queues", [
    column("Name", (q) => q.name, (q) => link(q.name, "queues", q.name)),
    column("State", (q) => health(q)[1], (q) => state(...health(q))),
    ...counts, counted("#Dead", (q) => q.dead), oldest, counted("#Workers", (q) => q.workers),
    column("Topics", (q) => q.settings.topics.join(), topicLinks),
  ], queues, { empty: ["None that you may see. Make one with ", command("queue create NAME TOPIC")] }));
  return { title: "Queues", feeds: [feed], view: () => [h("h1", null, "Queues"), shown(feed, "the queues", list)] };
}

function waitsFor(record) {
  const until = record.untilMs ? ` until ${timestamp(record.untilMs).slice(0, -4)}` : "";
  return `${enumName(record.state, "RECORD_STATE_")}${record.workerId && ` by ${record.workerId}`}${until}`;
}

const stuckKeys = (keys) => table("keys", [
  column("Key", (k) => asText(toBytes(k.key), k.keyIsCut) ?? k.key, (k) => [preview(k.key, 0, k.keyIsCut), k.keyIsCut && "…"]),
  counted("#Records behind", (k) => k.behind),
  column("Waits for", (k) => `${k.topic} ${k.partition} ${k.oldest.offset}`,
    (k) => link(`${k.topic} ${k.partition} at ${k.oldest.offset}`, "topics", k.topic, "records", k.partition, k.oldest.offset)),
  column("Which is", (k) => waitsFor(k.oldest)),
  counted("#Attempts", (k) => k.oldest.attempts),
  column("Last error", (k) => k.oldest.error, (k) => h("pre", null, k.oldest.error)),
], keys, { empty: "No key holds up another record.", key: (k) => `${k.topic} ${k.partition} ${k.oldest.offset}` });

function letters(topic, { records, done, failures }) {
  const header = (name) => ({ record }) => {
    const value = record.headers.findLast((each) => each.name === `__dlq.errors.${name}`)?.value;
    return value === undefined ? undefined : new TextDecoder().decode(toBytes(value));
  };
  const lack = failures[0] ?? (!done && records.length < LETTERS && "Only the newest records of the dead-letter topic were searched.");
  return [lack && h("p", { class: "warn" }, lack), table("letters", [
    column("Died", (f) => Number(f.record.timestampMs), (f) =>
      h("a", { class: "mono nowrap", href: route(["topics", topic, "records", f.partition, f.record.offset]) }, timestamp(f.record.timestampMs))),
    column("Error", header("message"), (f) => h("pre", null, header("message")(f) ?? span("faint", "open the record"))),
    counted("#Attempts", header("delivery.count")),
    column("Key", null, (f) => preview(f.record.key, 0, f.cut)),
    column("Value", null, (f) => preview(f.record.value, f.valueBytes)),
  ], records, { empty: lack ? "" : "None.", key: (f) => `${f.partition} ${f.record.offset}` })];
}

function details(name, { queue, partitions, stuckKeys: keys }, dead) {
  const { settings } = queue, stops = partitions.filter((p) => p.stopMessage).map((p) => `${p.topic} ${p.partition}: ${p.stopMessage}`);
  const troubles = [queue.deadLetterTrouble, queue.error?.message, ...stops.slice(0, 3)].filter(Boolean);
  return [
    troubles.length > 0 && notice("bad", "Something holds this queue up", troubles),
    h("p", null, state(...health(queue)), ` · ${count(queue.workers, "worker")} · reads `, topicLinks(queue),
      ` · ${count(settings.attempts, "attempt")} · leases of ${duration(settings.leaseMs / 1000)}${settings.keyOrder ? " · in key order" : ""}`),
    figures(["Ready", known(ready(queue), number)], ["Leased", number(queue.counts.leased)], ["Waiting", number(queue.counts.waiting)],
      ["Dead", number(queue.dead)], ["Oldest record", known(queue.oldestAgeSeconds, duration)]),
    settings.keyOrder && card("Stuck keys", stuckKeys(keys)),
    settings.deadLetters && shown(dead, "the dead letters", (found) => card("Newest dead letters", letters(settings.deadLetters, found),
      h("p", null, h("a", { href: route(["topics", settings.deadLetters, "records"], { header: `${QUEUE_HEADER}=${name}` }) }, "Search all dead letters")))),
    card("Partitions", table("partitions", [
      column("Partition", (p) => `${p.topic} ${p.partition}`, (p) => link(`${p.topic} ${p.partition}`, "topics", p.topic, "records", p.partition)),
      ...counts, oldest, counted("#Finished below", (p) => p.finishedBelow), counted("#End", (p) => p.endOffset),
    ], partitions)),
    actions(["Try the dead letters again", command("queue redrive", name)],
      queue.paused ? ["Hand out records again", command("queue resume", name)] : ["Stop handing out records", command("queue pause", name)]),
  ];
}

export function queuePage(name) {
  const dead = new Feed(() => {
    const topic = feed.data?.queue.settings.deadLetters, headers = [{ name: QUEUE_HEADER, value: toBase64(name) }];
    return topic ? searchStep({ topic, headers, backward: true, merge: true, maxRecords: LETTERS, previewBytes: LETTER_BYTES }) : [undefined, 0];
  });
  const feed = Feed.of("DescribeQueue", { name }, 30_000);
  return {
    title: name,
    get feeds() {
      return feed.data ? [feed, dead] : [feed];
    },
    view: () => [h("h1", null, name), shown(feed, "this queue", (described) => details(name, described, dead))],
  };
}
