// The topics, and one topic: a map of its partitions over the brokers, their offsets, and its settings.

import { ask } from "./api.js";
import { actions, card, command, figures, h, joined, known, legend, link, notice, shown, span, state } from "./dom.js";
import { Feed } from "./feed.js";
import { bytes, count, duration, number, total } from "./format.js";
import { route } from "./place.js";
import { column, table } from "./table.js";

const NO_LIMIT = ["-1", "9223372036854775807"];
const ROOMY = 60, MAPPED = 2000;

export const topicsFeed = () => new Feed(async (last) => {
  const [reply, cpuMs] = await ask("topics", { version: last?.version ?? "" });
  return [reply.topics ? reply : last, cpuMs];
}, 10_000);

const health = (topic) => (topic.leaderless ? ["bad", `${topic.leaderless} without a leader`]
  : topic.behind ? ["warn", `${topic.behind} out of sync`] : ["good", "in sync"]);

export function topicsPage() {
  const feed = topicsFeed();
  const list = ({ topics }) => card(null, table("topics", [
    column("Name", (t) => t.name, (t) => [link(t.name, "topics", t.name), t.mirrored && span("tag", "mirrored")]),
    column("State", (t) => health(t)[1], (t) => state(...health(t))),
    column("#Partitions", (t) => t.partitions, (t) => number(t.partitions)),
    column("#Replicas", (t) => t.replicas),
    column("Records", null, (t) => link("Browse", "topics", t.name, "records")),
  ], topics.filter((t) => !t.internal).sort((a, b) => b.leaderless - a.leaderless || b.behind - a.behind),
  { empty: ["None that you may see. Make one with ", command("topic create NAME")] }));
  return { title: "Topics", feeds: [feed], view: () => [h("h1", null, "Topics"), shown(feed, "the topics", list)] };
}

function cell(partition, node) {
  if (!partition.replicas.includes(node)) return h("div", { class: "cell" });
  const end = partition.offsets.followerEndOffsets[node];
  const [kind, text] = partition.leader === undefined ? ["leaderless", "no leader"]
    : node === partition.leader ? ["leader", "leader"]
    : partition.isr.includes(node) ? ["follower", "in sync"]
    : ["lagging", end === undefined ? "out of sync" : `out of sync, ${count(partition.offsets.logEndOffset - end, "record")} behind`];
  return h("div", { class: `cell ${kind}`, title: `Partition ${partition.partition} on broker ${node}: ${text}` });
}

function map(partitions) {
  const nodes = [...new Set(partitions.flatMap((partition) => partition.replicas))].sort((a, b) => a - b);
  const dense = partitions.length > ROOMY, size = dense ? 12 : 32;
  const perBand = Math.max(5, Math.floor((Math.min(innerWidth, 1200) - 170) / (size + 3) / 5) * 5);
  return Array.from({ length: Math.ceil(partitions.length / perBand) }, (_, index) => {
    const band = partitions.slice(index * perBand, (index + 1) * perBand);
    return h("div", { class: dense ? "map dense" : "map", style: { gridTemplateColumns: `auto repeat(${band.length}, ${size}px)` } },
      span("label", "partition"), band.map(({ partition }) => span("index", dense && partition % 5 ? "" : partition)),
      nodes.map((node) => [span("label", `broker ${node}`), band.map((partition) => cell(partition, node))]));
  });
}

function readable(name, value) {
  if (NO_LIMIT.includes(value)) return "no limit";
  return name.endsWith(".ms") && value >= 1000 ? duration(value / 1000) : name.endsWith(".bytes") && value >= 0 ? bytes(Number(value)) : value;
}

function details(name, { topic, offsets, config, overridden, withoutEffect }) {
  const partitions = topic.partitions.map((partition, index) => ({ ...partition, offsets: offsets[index] }));
  const field = (key) => (p) => (p.offsets.error ? undefined : Number(p.offsets[key]));
  const offset = (title, key, format = number) => column(title, field(key), (p) => known(field(key)(p), format));
  const trouble = (p) => (p.offsets.error ? 2 : p.isr.length < p.replicas.length ? 1 : 0);
  const failed = offsets.filter(({ error }) => error), isMirrored = topic.mirrorSource && !topic.promoted;
  const origin = ([key]) => (!overridden.includes(key) ? "default" : withoutEffect.includes(key) ? "set, without effect" : "set on this topic");
  const ends = total(partitions.map(field("highWatermark")));
  return [
    failed.length > 0 && notice("bad", `No offsets from ${count(failed.length, "partition")}`,
      [...new Set(failed.map(({ error }) => error.message))].slice(0, 3)),
    isMirrored && notice("faint", [link("Mirrored", "mirrors"), ` from ${topic.mirrorSource.name}, so it takes no other writes`]),
    figures(["Partitions", number(partitions.length)], ["Replicas", partitions[0].replicas.length],
      ["Offsets kept", known(ends, () => number(ends - total(partitions.map(field("logStartOffset")))))],
      ["Size of one copy", known(total(partitions.map(field("sizeBytes"))), bytes)]),
    partitions.length <= MAPPED && card("Replicas", map(partitions),
      legend(["leader", "leader"], ["follower", "in sync"], ["lagging", "out of sync"], ["leaderless", "no leader"])),
    card("Partitions", table("partitions", [
      column("Partition", (p) => p.partition, (p) => link(p.partition, "topics", name, "records", p.partition)),
      column("Leader", (p) => p.leader ?? "none", (p) => p.leader ?? span("bad", "none")),
      column("Replicas", (p) => p.replicas.map((node) => (p.isr.includes(node) ? node : `${node} out of sync`)).join(),
        (p) => joined(p.replicas.map((node) => (p.isr.includes(node) ? node : span("warn", `${node} (out of sync)`))))),
      offset("#Log start", "logStartOffset"), offset("#High watermark", "highWatermark"), offset("#Log end", "logEndOffset"),
      offset("#Size", "sizeBytes", bytes),
    ], partitions.toSorted((a, b) => trouble(b) - trouble(a)))),
    card("Settings", table("settings", [
      column("Name", ([key]) => key, ([key]) => span("mono", key)),
      column("Value", ([, value]) => value, ([key, value]) => h("span", { title: value }, readable(key, value))),
      column("From", origin, (entry) => (origin(entry) === "default" ? span("faint", "default") : h("b", null, origin(entry)))),
    ], Object.entries(config).sort(([a], [b]) => overridden.includes(b) - overridden.includes(a) || a.localeCompare(b)))),
    actions(isMirrored ? ["Let it take writes", command("topic promote", name)] : ["Change a setting", command("topic alter --config retention.ms=7d", name)],
      ["See what deleting old records would do", command("topic truncate --dry-run --before '30d ago'", name)]),
  ];
}

export function topicPage(name) {
  const feed = Feed.of("DescribeTopic", { name }, 30_000);
  const view = () => [
    h("div", { class: "heading" }, h("h1", null, name),
      feed.data && h("a", { class: "button primary", href: route(["topics", name, "records"]) }, "Browse records")),
    shown(feed, "this topic", (described) => details(name, described)),
  ];
  return { title: name, feeds: [feed], view };
}
