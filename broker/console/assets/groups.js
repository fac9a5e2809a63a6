// The groups with their lag, and one group: who is behind in which partition, and why.

import { call } from "./api.js";
import { chart, Histories } from "./chart.js";
import { actions, card, command, figures, h, joined, known, legend, link, notice, shown, span } from "./dom.js";
import { Feed } from "./feed.js";
import { brief, count, duration, enumName, greatest, number, total } from "./format.js";
import { route } from "./place.js";
import { column, table } from "./table.js";

const TOPICS_NAMED = 3;
// A member that commits every few seconds always seems that far behind.
const KEEPING_UP_SECONDS = 15;
const groupLags = new Histories();
const stateOf = (group) => enumName(group.state, "GROUP_STATE_");
const placeOf = (partition) => `${partition.topic} ${partition.partition}`;

export function lagOf({ topics, lags }) {
  const each = topics.map((topic) => lags.find((lag) => lag.topic === topic) ?? {});
  return { records: total(each.map((lag) => lag.lag)), seconds: greatest(each.map((lag) => lag.lagSeconds)) };
}

export const groupsFeed = () => new Feed(async () => {
  const answer = await call("ListGroups", { withLag: true });
  groupLags.note(answer[0].groups.map((group) => [group.name, lagOf(group).records]));
  return answer;
});

export function groupsPage() {
  const feed = groupsFeed();
  const list = ({ groups }) => card(null, table("groups", [
    column("Name", (g) => g.name, (g) => link(g.name, "groups", g.name)),
    column("#Lag", (g) => g.records, (g) => known(g.records, number)),
    column("#Behind by", (g) => g.seconds, (g) => known(g.seconds, duration)),
    column("#Trend", (g) => groupLags.rate(g.name), (g) => groupLags.trend(g.name)),
    column("#Members", (g) => g.members),
    column("State", stateOf),
    column("Topics", (g) => g.topics.join(), (g) => [joined(g.topics.slice(0, TOPICS_NAMED).map((topic) => link(topic, "topics", topic))),
      g.topics.length > TOPICS_NAMED && ` and ${g.topics.length - TOPICS_NAMED} more`]),
  ], groups.map((group) => ({ ...group, ...lagOf(group) })), { empty: "None that you may see. A group appears when a consumer names one." }));
  return { title: "Groups", feeds: [feed], view: () => [h("h1", null, "Groups"), shown(feed, "the groups", list)] };
}

function bar(partition) {
  if (partition.logEndOffset === undefined) return span("faint", "unknown");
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

function why(partition, lags, commits) {
  if (partition.error) return "see above";
  if (!(partition.lag > 0)) return "";
  if (!partition.memberId) return "no member reads it";
  if (partition.lagSeconds < KEEPING_UP_SECONDS) return "keeping up";
  const growth = lags.rate(placeOf(partition));
  if (commits.rate(placeOf(partition)) === 0) return partition.currentOffset > Number(partition.committedOffset ?? 0) ? "reading, not committing" : "not moving";
  return growth > 0 ? "slower than the writers" : growth < 0 ? "catching up" : "";
}

function details(name, { group, members, partitions }, lags, commits) {
  const failed = partitions.filter((partition) => partition.error);
  const names = new Map(members.map((member) => [member.memberId, member.instanceId || member.memberId.slice(-8)]));
  const owned = Map.groupBy(partitions, (partition) => partition.memberId);
  const offset = (title, field, none = "unknown") => column(title, (p) => p[field], (p) => (p[field] === undefined ? span("faint", none) : number(p[field])));
  return [
    failed.length > 0 && notice("bad", `Trouble with ${count(failed.length, "partition")}`,
      failed.slice(0, 3).map((partition) => `${placeOf(partition)}: ${partition.error.message}`)),
    figures(["Lag in records", known(total(partitions.map((p) => p.lag)), number)],
      ["Behind by", known(greatest(partitions.map((p) => p.lagSeconds)), duration)],
      ["Members", number(members.length)], ["State", stateOf(group)], ["Coordinator", `broker ${group.coordinator}`]),
    card("Lag since this page was opened", chart(lags.of(""), [["value", "records"]], brief, { width: 1100 })),
    card("Partitions", table("partitions", [
      column("Partition", placeOf, (p) => h("a", { href: route(["topics", p.topic, "records", p.partition], { from: p.committedOffset, order: "oldest" }) }, placeOf(p))),
      offset("#Lag", "lag"),
      column("#Behind by", (p) => p.lagSeconds, (p) => known(p.lagSeconds, duration)),
      column("#Trend", (p) => lags.rate(placeOf(p)), (p) => lags.trend(placeOf(p))),
      column("Why", (p) => why(p, lags, commits)),
      column("Member", (p) => names.get(p.memberId), (p) => span("mono", names.get(p.memberId) ?? span("faint", "none"))),
      column("Progress", null, bar),
      offset("#Commit", "committedOffset", "none"), offset("#Current", "currentOffset", "none"),
      offset("#High watermark", "highWatermark"), offset("#Log end", "logEndOffset"),
    ], partitions),
    legend(["committed", "committed"], ["in-hand", "read, not committed"], ["waiting", "not yet read"], ["unreplicated", "not yet replicated"])),
    card("Members", table("members", [
      column("Member", (m) => m.memberId, (m) => h("span", { class: "mono", title: m.memberId }, names.get(m.memberId))),
      column("Client", (m) => m.clientName, (m) => [m.clientName, m.away && span("warn", " (away)")]),
      column("Topics", (m) => m.topics.join(", ")),
      column("#Partitions", (m) => owned.get(m.memberId)?.length ?? 0),
    ], members, { empty: "No consumer is running." })),
    actions(["See what skipping to the end would do", command("group seek --dry-run --to latest", name, ...group.topics.slice(0, 1))]),
  ];
}

export function groupPage(name) {
  const lags = new Histories(), commits = new Histories();
  const feed = new Feed(async () => {
    const answer = await call("DescribeGroup", { name }), { partitions } = answer[0];
    lags.note([["", total(partitions.map((p) => p.lag))], ...partitions.map((p) => [placeOf(p), p.lag])]);
    commits.note(partitions.map((p) => [placeOf(p), p.committedOffset ?? 0]));
    return answer;
  }, 30_000);
  const view = () => [h("h1", null, name), shown(feed, "this group", (described) => details(name, described, lags, commits))];
  return { title: name, feeds: [feed], view };
}
