// The first page: what is wrong, then the throughput and the brokers.

import { ask } from "./api.js";
import { chart } from "./chart.js";
import { card, figures, h, known, link, notice, refusal, span, state } from "./dom.js";
import { Feed } from "./feed.js";
import { brief, bytes, count, number } from "./format.js";
import { groupsFeed } from "./groups.js";
import * as problems from "./problems.js";
import { column, table } from "./table.js";
import { topicsFeed } from "./topics.js";

const HEALTH_PAUSE_MS = 5000;

// It calls the cluster well only if every check has a current answer.
function verdict(checks) {
  const lines = checks.flatMap(([feed, , check]) => (feed.data ? check(feed.data) : []));
  const unknown = checks.filter(([feed]) => !feed.data || feed.error);
  const failed = unknown.filter(([feed]) => feed.error && feed.error.status !== 403);
  const texts = [...lines.filter(([kind]) => kind === "bad"), ...lines.filter(([kind]) => kind !== "bad")].map(([, text]) => text);
  if (failed.length) texts.push(`The state of the ${failed.map(([, name]) => name).join(", ")} is unknown. ${failed[0][0].error.message}`);
  if (lines.some(([kind]) => kind === "bad")) return notice("bad", "The cluster needs attention", texts);
  if (lines.length) return notice("warn", "Something needs a look", texts);
  if (failed.length) return notice("warn", "The cluster's health is unknown", texts);
  if (unknown.some(([feed]) => !feed.error)) return notice("faint", "Checking the cluster…");
  return notice("good", unknown.length ? "Nothing is wrong with what you may see" : "Every broker is reachable and every replica is in sync");
}

function health(broker) {
  if (broker.silent) return ["bad", "unreachable"];
  if (broker.state === "BROKER_STATE_FENCED") return ["bad", "not serving"];
  if (broker.problems.length) return ["warn", "unhealthy"];
  if (broker.state === "BROKER_STATE_STOPPING") return ["warn", "stopping"];
  return ["good", broker.draining ? (broker.replicas ? "live, draining" : "live, drained") : "live"];
}

const brokers = (cluster) => table("brokers", [
  column("Node", (b) => b.nodeId),
  column("Health", (b) => health(b)[1], (b) => state(...health(b))),
  column("Address", (b) => b.address, (b) => span("mono", b.address)),
  column("Role", (b) => (b.nodeId === cluster.controller ? "controller" : b.voter ? "voter" : "broker")),
  column("Version", (b) => b.version, (b) => known(b.version || undefined, String)),
  ...(cluster.brokers.some((b) => b.rack) ? [column("Rack", (b) => b.rack)] : []),
  column("#Disk free", (b) => b.diskFreeBytes, (b) => known(b.diskFreeBytes, (free) =>
    span(problems.isLowOnDisk(b) ? "warn" : "", `${bytes(free)} of ${bytes(b.diskTotalBytes)}`))),
  column("#Replicas", (b) => b.replicas, (b) => number(b.replicas)),
  column("#Leading", (b) => b.leaders, (b) => number(b.leaders)),
], cluster.brokers);

export function overviewPage() {
  const cluster = Feed.of("DescribeCluster", {}, HEALTH_PAUSE_MS), traffic = new Feed(() => ask("traffic"));
  const topics = topicsFeed(), groups = groupsFeed(), queues = Feed.of("ListQueues");
  const checks = [
    [cluster, "brokers", problems.ofCluster], [topics, "topics", problems.ofTopics], [groups, "groups", problems.ofGroups],
    [queues, "queues", problems.ofQueues], [Feed.of("ListOpenTransactions"), "transactions", problems.ofTransactions],
    [new Feed(() => ask("mirrors")), "mirrors", problems.ofMirrors],
  ];
  const counted = (items, section) => known(items?.length, (n) => link(number(n), section));
  function view() {
    const about = cluster.data, live = about?.brokers.filter((broker) => broker.state === "BROKER_STATE_LIVE" && !broker.silent);
    return [
      verdict(checks),
      about?.movingPartitions > 0 && notice("faint", `Moving ${count(about.movingPartitions, "partition")} to other brokers`),
      figures(["Brokers live", known(live, () => `${live.length} of ${about.brokers.length}`)],
        ["Topics", counted(topics.data?.topics.filter((topic) => !topic.internal), "topics")],
        ["Groups", counted(groups.data?.groups, "groups")], ["Queues", counted(queues.data?.queues, "queues")]),
      traffic.data && h("div", { class: "columns" },
        card("Records a second", chart(traffic.data.rates, [["records_in", "written"], ["records_out", "read"]], brief)),
        card("Bytes a second", chart(traffic.data.rates, [["bytes_in", "written"], ["bytes_out", "read"]], bytes, { base: 1024 }))),
      about ? card("Brokers", brokers(about)) : cluster.error && refusal(cluster.error, "the brokers"),
    ];
  }
  return { title: "Overview", feeds: [traffic, ...checks.map(([feed]) => feed)], view };
}
