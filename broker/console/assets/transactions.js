// The transactions that are open, and the partitions and groups that wait for them.

import { card, command, h, known, link, shown, span, state } from "./dom.js";
import { Feed } from "./feed.js";
import { duration, enumName, number } from "./format.js";
import { column, table } from "./table.js";

const age = column("#Open for", (t) => t.ageMs, (t) => known(t.ageMs, (ms) => duration(ms / 1000)));
const where = ({ participant: p }) => (p.group ? `group ${p.group}` : `${p.topic} ${p.partition}`);

const open = ({ transactions }) => card("Open", table("transactions", [
  column("Transactional id", (t) => t.transaction.transactionalId),
  column("State", (t) => enumName(t.state, "TRANSACTION_STATE_")),
  age,
  column("#Timeout", (t) => t.transactionTimeoutMs, (t) => duration(t.transactionTimeoutMs / 1000)),
  column("To abort it", null, (t) => command("transaction abort", t.transaction.transactionalId)),
], transactions, { empty: "No transaction that you may see is open." }));

const waiting = ({ transactions }) => card("Who waits for them", table("waiting", [
  column("Partition or group", where, (t) => (t.participant.group ? link(where(t), "groups", t.participant.group) : link(where(t), "topics", t.participant.topic))),
  column("#Readers stop at", (t) => t.firstOffset, (t) => (t.firstOffset === undefined ? "" : number(t.firstOffset))),
  age,
  column("Transactional id", (t) => (t.hanging ? "hangs" : t.transactionalId),
    (t) => (t.hanging ? [state("bad", "hangs "), command("transaction abort --hanging")] : t.transactionalId || span("faint", "unknown"))),
], transactions, { empty: "Nobody.", key: (t) => `${where(t)} ${t.producerId}` }));

export function transactionsPage() {
  const ids = Feed.of("ListTransactions", { unfinished: true }), blocking = Feed.of("ListOpenTransactions");
  const view = () => [h("h1", null, "Transactions"), shown(ids, "the transactions", open), shown(blocking, "who waits for them", waiting)];
  return { title: "Transactions", feeds: [ids, blocking], view };
}
