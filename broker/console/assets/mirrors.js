// The topics that are copies of another cluster's, and how far behind each is.

import { ask } from "./api.js";
import { card, command, h, known, link, shown, state } from "./dom.js";
import { Feed } from "./feed.js";
import { duration, number } from "./format.js";
import { SILENT_SECONDS } from "./problems.js";
import { column, table } from "./table.js";

const health = ({ silentSeconds }) => (silentSeconds === null ? ["warn", "not heard from"]
  : silentSeconds > SILENT_SECONDS ? ["warn", `silent for ${duration(silentSeconds)}`] : ["good", "copying"]);

const list = ({ mirrors }) => card(null, table("mirrors", [
  column("Topic", (m) => m.name, (m) => link(m.name, "topics", m.name)),
  column("Mirror", (m) => health(m)[1], (m) => state(...health(m))),
  column("#Lag when last heard", (m) => m.lag, (m) => known(m.lag, number)),
  column("Source", (m) => m.source),
  column("To let it take writes", null, (m) => command("topic promote", m.name)),
], mirrors, { empty: ["No topic that you may see is mirrored. Start with ", command("mirror kafka://HOST:PORT")] }));

export function mirrorsPage() {
  const feed = new Feed(() => ask("mirrors"));
  return { title: "Mirrors", feeds: [feed], view: () => [h("h1", null, "Mirrors"), shown(feed, "the mirrors", list)] };
}
