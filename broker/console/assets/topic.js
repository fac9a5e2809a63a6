// One topic: a map of its partitions over the brokers, their offsets, and its settings.

import { call } from "./api.js";
import { card, figures, h, legend, link, notice, route, span, table } from "./dom.js";
import { bytes, count, duration, number, sum } from "./format.js";

const ROOMY = 30, DENSE = 70;
const NO_LIMIT = ["-1", "9223372036854775807"];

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
  const dense = partitions.length > 2 * ROOMY;
  const perBand = dense ? DENSE : ROOMY;
  const size = dense ? 12 : partitions.length > 12 ? 32 : 64;
  return Array.from({ length: Math.ceil(partitions.length / perBand) }, (_, index) => {
    const band = partitions.slice(index * perBand, (index + 1) * perBand);
    return h("div", { class: dense ? "map dense" : "map", style: { gridTemplateColumns: `auto repeat(${band.length}, ${size}px)` } },
      span("label", "partition"), band.map(({ partition }) => span("index", dense && partition % 10 ? "" : partition)),
      nodes.map((node) => [span("label", `broker ${node}`), band.map((partition) => cell(partition, node))]));
  });
}

function partitionRow(name, { partition, leader, replicas, isr, offsets }) {
  const known = (value, format) => (offsets.error ? "–" : format(Number(value)));
  return [link(partition, "topics", name, "records", partition), leader ?? span("bad", "none"),
    replicas.map((node, index) => [index ? ", " : "", isr.includes(node) ? node : span("warn", `${node} (out of sync)`)]),
    known(offsets.logStartOffset, number), known(offsets.highWatermark, number), known(offsets.logEndOffset, number),
    known(offsets.sizeBytes, bytes)];
}

function readable(name, value) {
  if (NO_LIMIT.includes(value)) return "no limit";
  return name.endsWith(".ms") ? duration(value / 1000) : name.endsWith(".bytes") ? bytes(Number(value)) : value;
}

export async function topic(name) {
  const described = await call("DescribeTopic", { name });
  const partitions = described.topic.partitions.map((partition, index) => ({ ...partition, offsets: described.offsets[index] }));
  const trouble = (p) => (p.offsets.error ? 2 : p.isr.length < p.replicas.length ? 1 : 0);
  const failed = described.offsets.filter((offsets) => offsets.error);
  return [
    h("div", { class: "heading" }, h("h1", {}, name),
      h("a", { class: "button primary", href: route("topics", name, "records", 0) }, "Browse records")),
    failed.length > 0 && notice("bad", `No offsets from ${count(failed.length, "partition")}`,
      [...new Set(failed.map((offsets) => offsets.error.message))].slice(0, 3)),
    figures(["Partitions", number(partitions.length)], ["Replicas", partitions[0].replicas.length],
      ["Offsets kept", number(sum(described.offsets, "highWatermark") - sum(described.offsets, "logStartOffset"))],
      ["Size of one copy", bytes(sum(described.offsets, "sizeBytes"))]),
    card("Replicas", map(partitions),
      legend(["leader", "leader"], ["follower", "in sync"], ["lagging", "out of sync"], ["leaderless", "no leader"])),
    card("Partitions", table(["Partition", "Leader", "Replicas", "#Log start", "#High watermark", "#Log end", "#Size"],
      partitions.toSorted((a, b) => trouble(b) - trouble(a)), (partition) => partitionRow(name, partition))),
    card("Settings", table(["Name", "Value", "From"], Object.entries(described.config).sort(), ([key, value]) => [
      span("mono", key), h("span", { title: value }, readable(key, value)),
      described.overridden.includes(key) ? h("b", {}, described.withoutEffect.includes(key) ? "set, without effect" : "set on this topic") : span("faint", "default")])),
  ];
}
