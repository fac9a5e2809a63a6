// One group: its lag over time, its members, and the four offsets of each partition.

import { call } from "./api.js";
import { chart } from "./chart.js";
import { card, figures, h, legend, link, notice, span, table } from "./dom.js";
import { brief, count, duration, number, sum } from "./format.js";
import { groupState } from "./overview.js";

const POINTS_KEPT = 200;
const histories = new Map();

function bar(partition) {
  if (partition.logEndOffset === undefined) return span("bad", "unknown");
  const start = Number(partition.logStartOffset), end = Number(partition.logEndOffset);
  const marks = [["committed", partition.committedOffset], ["in-hand", partition.currentOffset],
    ["waiting", partition.highWatermark], ["unreplicated", end]];
  let reached = start;
  return h("div", { class: "bar", title: `From offset ${number(start)} to ${number(end)}` }, marks.map(([kind, offset]) => {
    const length = Math.max(0, Math.min(end, Number(offset ?? start)) - reached);
    reached += length;
    return length > 0 && h("div", { class: kind, style: { flex: `${length} 0 2px` } });
  }));
}

export async function group(name) {
  const { group, members, partitions } = await call("DescribeGroup", { name });
  const lag = sum(partitions, "lag");
  const history = [...(histories.get(name) ?? []), { time_ms: Date.now(), lag }].slice(-POINTS_KEPT);
  histories.set(name, history);
  const failed = partitions.filter((partition) => partition.error);
  const names = new Map(members.map((member) => [member.memberId, member.instanceId || member.memberId.slice(-8)]));
  return [
    h("h1", {}, name),
    failed.length > 0 && notice("bad", `Trouble with ${count(failed.length, "partition")}`,
      failed.slice(0, 3).map((partition) => `${partition.topic} ${partition.partition}: ${partition.error.message}`)),
    figures(["State", groupState(group)], ["Members", number(members.length)], ["Lag in records", number(lag)],
      ["Oldest unfinished", duration(Math.max(0, ...partitions.map((partition) => partition.lagSeconds ?? 0)))],
      ["Coordinator", `broker ${group.coordinator}`]),
    card("Lag since this page was opened", chart(history, [["lag", "records"]], brief, { width: 1100 })),
    card("Partitions",
      table(["Partition", "Member", "Progress", "#Commit", "#Current", "#High watermark", "#Log end", "#Lag"], partitions, (p) => [
        link(`${p.topic} ${p.partition}`, "topics", p.topic, "records", p.partition), span("mono", names.get(p.memberId) ?? "–"),
        bar(p), ...[p.committedOffset, p.currentOffset, p.highWatermark, p.logEndOffset, p.lag].map((value) => number(value))]),
      legend(["committed", "committed"], ["in-hand", "read, not committed"], ["waiting", "not yet read"],
        ["unreplicated", "not yet replicated"])),
    card("Members", table(["Member", "Client", "Topics", "#Partitions"], members, (member) => [
      h("span", { class: "mono", title: member.memberId }, names.get(member.memberId)),
      [member.clientName || "–", member.away && span("warn", " (away)")], member.topics.join(", "),
      partitions.filter((partition) => partition.memberId === member.memberId).length], "No consumer is running.")),
  ];
}
