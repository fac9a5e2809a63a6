// The first page: what is wrong, then the brokers, the throughput, the topics and the groups.

import { attempt } from "./api.js";
import { chart } from "./chart.js";
import { card, figures, h, link, notice, span, table } from "./dom.js";
import { brief, bytes, count, number } from "./format.js";

const BROKER_STATES = {
  BROKER_STATE_LIVE: ["good", "live"],
  BROKER_STATE_STOPPING: ["warn", "stopping"],
  BROKER_STATE_FENCED: ["bad", "unreachable"],
};
const TOPICS_NAMED = 5;

const leaderless = (topic) => topic.partitions.filter((p) => p.leader === undefined).length;
const behind = (topic) => topic.partitions.filter((p) => p.isr.length < p.replicas.length).length;
const isInternal = (topic) => topic.name.startsWith("__skidway");
export const groupState = (group) => group.state.replace("GROUP_STATE_", "").toLowerCase();

function named(topics) {
  const links = topics.slice(0, TOPICS_NAMED).map((topic, index) => [index ? ", " : "", link(topic.name, "topics", topic.name)]);
  return [topics.length ? ": " : "", links, topics.length > TOPICS_NAMED ? ` and ${topics.length - TOPICS_NAMED} more.` : "."];
}

function verdict(cluster, topics) {
  if (cluster.failure) return notice("bad", "The cluster cannot be described", [cluster.failure]);
  const down = cluster.brokers.filter((broker) => broker.state === "BROKER_STATE_FENCED");
  const noController = cluster.controller === undefined;
  const lines = [
    noController && "This broker knows of no controller: a majority of the voters is down or out of its reach. What follows may be out of date.",
    cluster.leaderlessPartitions > 0 && [
      `${count(cluster.leaderlessPartitions, "partition")} without a leader, and so neither written nor read`,
      named(topics.filter(leaderless))],
    ...down.map((broker) => `Broker ${broker.nodeId} at ${broker.address} is unreachable.`),
    cluster.underReplicatedPartitions > 0 && [
      `${count(cluster.underReplicatedPartitions, "partition")} with a replica out of sync`, named(topics.filter(behind))],
  ].filter(Boolean);
  const moving = cluster.movingPartitions ? [`Moving ${count(cluster.movingPartitions, "partition")} to other brokers.`] : [];
  if (!lines.length) return notice("good", "Every broker is reachable and every replica is in sync", moving);
  const grave = noController || cluster.leaderlessPartitions > 0;
  return notice(grave ? "bad" : "warn", grave ? "The cluster needs attention" : "The cluster is degraded", [...lines, ...moving]);
}

function brokerRow(cluster, broker) {
  const [kind, state] = BROKER_STATES[broker.state] ?? ["faint", "unknown"];
  const role = broker.nodeId === cluster.controller ? h("b", {}, "controller") : broker.voter ? "voter" : "broker";
  const draining = broker.draining ? (broker.replicas ? ", draining" : ", drained") : "";
  return [broker.nodeId, span("mono", broker.address), span(`state ${kind}`, state + draining), role, broker.rack || "–",
    number(broker.replicas), number(broker.leaders)];
}

function topicRow(topic) {
  const health = leaderless(topic) ? span("state bad", `${leaderless(topic)} without a leader`)
    : behind(topic) ? span("state warn", `${behind(topic)} out of sync`) : span("state good", "in sync");
  return [link(topic.name, "topics", topic.name), number(topic.partitions.length), topic.partitions[0].replicas.length, health];
}

export async function overview() {
  const [cluster, listed, groups, traffic] = await Promise.all([
    attempt("DescribeCluster"), attempt("ListTopics", { includeInternal: true }), attempt("ListGroups"), attempt("traffic"),
  ]);
  const topics = listed.topics ?? [];
  const own = topics.filter((topic) => !isInternal(topic)).sort((a, b) => leaderless(b) - leaderless(a) || behind(b) - behind(a));
  const live = cluster.brokers?.filter((broker) => broker.state === "BROKER_STATE_LIVE");
  return [
    verdict(cluster, topics),
    live && figures(["Brokers live", `${live.length} of ${cluster.brokers.length}`],
      ["Controller", cluster.controller === undefined ? "none" : `broker ${cluster.controller}`],
      ["Topics", number(cluster.topics)], ["Partitions", number(cluster.partitions)], ["Groups", number(groups.groups?.length)]),
    traffic.rates && h("div", { class: "columns" },
      card("Records a second", chart(traffic.rates, [["records_in", "written"], ["records_out", "read"]], brief)),
      card("Bytes a second", chart(traffic.rates, [["bytes_in", "written"], ["bytes_out", "read"]], bytes, { base: 1024 }))),
    live && card("Brokers", table(["Node", "Address", "State", "Role", "Rack", "#Replicas", "#Leading"],
      cluster.brokers, (broker) => brokerRow(cluster, broker))),
    h("div", { class: "columns" },
      card("Topics", table(["Name", "#Partitions", "#Replicas", "State"], own, topicRow,
        listed.failure ?? "None yet. Make one with: skidway topic create NAME")),
      card("Groups", table(["Name", "#Members", "State", "Topics"], groups.groups ?? [],
        (group) => [link(group.name, "groups", group.name), group.members, groupState(group), group.topics.join(", ")],
        groups.failure ?? "None yet. A group appears when a consumer names one."))),
  ];
}
