// What is wrong with a cluster. Each function gives a list of [severity, sentence].

import { command, joined, link } from "./dom.js";
import { bytes, count, duration } from "./format.js";
import { lagOf } from "./groups.js";

const NAMED = 5, BEHIND_SECONDS = 600, OPEN_SECONDS = 60, LOW_DISK = 0.1;
export const SILENT_SECONDS = 30;

export const isLowOnDisk = (broker) => broker.diskFreeBytes < broker.diskTotalBytes * LOW_DISK;

function about(severity, items, section, sentence) {
  const links = joined(items.slice(0, NAMED).map(({ name }) => link(name, section, name)));
  return items.length ? [[severity, [sentence(items.length), ": ", links, items.length > NAMED ? ` and ${items.length - NAMED} more.` : "."]]] : [];
}

export function ofCluster(cluster) {
  const lines = cluster.controller === undefined ? [["bad", "There is no controller: a majority of the voters is down, or out of this broker's reach."]] : [];
  for (const broker of cluster.brokers) {
    const name = `Broker ${broker.nodeId} at ${broker.address}`;
    if (broker.silent) lines.push(["warn", `${name} is unreachable.`]);
    else if (broker.state === "BROKER_STATE_FENCED") lines.push(["warn", `${name} is not serving.`]);
    lines.push(...broker.problems.map((problem) => ["warn", `${name}: ${problem}.`]));
    if (isLowOnDisk(broker)) lines.push(["warn", `${name} has only ${bytes(broker.diskFreeBytes)} of disk left.`]);
  }
  return lines;
}

export const ofTopics = ({ topics }) => [
  ...about("bad", topics.filter((t) => t.leaderless), "topics", () => "Partitions without a leader, and so neither written nor read"),
  ...about("warn", topics.filter((t) => t.behind).sort((a, b) => a.internal - b.internal), "topics", () => "Replicas out of sync"),
];

export const ofGroups = ({ groups }) =>
  about("warn", groups.filter((group) => lagOf(group).seconds > BEHIND_SECONDS), "groups", (n) => `${count(n, "group")} over ten minutes behind`);

export const ofQueues = ({ queues }) => [
  ...about("bad", queues.filter((q) => q.stoppedPartitions || q.deadLetterTrouble), "queues", (n) => `${count(n, "queue")} stuck`),
  ...about("warn", queues.filter((q) => q.dead > 0), "queues", (n) => `${count(n, "queue")} with dead letters`),
  ...about("warn", queues.filter((q) => !q.paused && q.counts.ready > 0 && q.oldestAgeSeconds > BEHIND_SECONDS), "queues",
    (n) => `${count(n, "queue")} over ten minutes behind`),
];

export function ofTransactions({ transactions }) {
  if (transactions.some((each) => each.hanging)) {
    return [["bad", [link("A transaction hangs", "transactions"), ", and its readers wait. End it with ", command("transaction abort --hanging"), "."]]];
  }
  const seconds = (transactions[0]?.ageMs ?? 0) / 1000;
  return seconds > OPEN_SECONDS ? [["warn", [link("A transaction", "transactions"), ` has been open for ${duration(seconds)}, and its readers wait.`]]] : [];
}

export const ofMirrors = ({ mirrors }) =>
  about("warn", mirrors.filter((m) => (m.silentSeconds ?? Infinity) > SILENT_SECONDS), "topics", (n) => `${count(n, "mirrored topic")} not heard from`);
