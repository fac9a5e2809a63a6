// Shows the page that the address names, with the true age of what is on it. Preact changes only what has changed.
//
// A page is { title, feeds, view, leave? }. Its feeds are polled for as long as it is on screen.

import { ask, signOut, Unreachable } from "./api.js";
import { h, notice, span } from "./dom.js";
import { Feed } from "./feed.js";
import { duration } from "./format.js";
import { groupPage, groupsPage } from "./groups.js";
import { login } from "./login.js";
import { mirrorsPage } from "./mirrors.js";
import { overviewPage } from "./overview.js";
import { onRedraw, place, route } from "./place.js";
import { render } from "./preact.js";
import { queuePage, queuesPage } from "./queues.js";
import { recordPage } from "./record.js";
import { recordsPage } from "./records.js";
import { topicPage, topicsPage } from "./topics.js";
import { transactionsPage } from "./transactions.js";

const TICK_MS = 500;
const SECTIONS = ["Topics", "Groups", "Queues", "Transactions", "Mirrors"];
const session = new Feed(() => ask("session"), 2000);
let page, content, scrollTo;

function pageAt({ parts: [section, name, part, partition, offset], options }) {
  if (section === "topics" && part === "records") return offset ? recordPage(name, partition, offset) : recordsPage(name, { partition, ...options });
  if (section === "topics") return name ? topicPage(name) : topicsPage();
  if (section === "groups") return name ? groupPage(name) : groupsPage();
  if (section === "queues") return name ? queuePage(name) : queuesPage();
  return section === "transactions" ? transactionsPage() : section === "mirrors" ? mirrorsPage() : overviewPage();
}

// That of the oldest thing on the page.
function age() {
  const times = page.feeds.map((feed) => feed.askedAt).filter(Boolean);
  return times.length ? duration(Math.floor((Date.now() - Math.min(...times)) / 1000)) : null;
}

function warning() {
  const lost = [session, ...page.feeds].find((feed) => feed.error instanceof Unreachable);
  const stale = page.feeds.find((feed) => feed.isStale), old = age() ? ` What you see is ${age()} old.` : "";
  if (lost) return ["This page is out of date", `${lost.error.message}${old} Any other broker's console shows the same cluster.`];
  if (stale) return ["This page is out of date", (stale.error?.message ?? "The broker has not answered yet.") + old];
  if (session.data?.cutOff) return ["This page may be out of date", `Broker ${session.data.node} cannot reach a majority of the voters, so it does not hear of changes.`];
  return null;
}

async function leave() {
  await signOut();
  location.reload(); // So that nothing which the user has seen stays in memory.
}

function header() {
  const [section] = place().parts;
  return h("header", null,
    h("a", { class: "brand", href: "#/" }, h("img", { src: "logo.svg", alt: "", width: 24, height: 24 }), "Skidway"),
    h("nav", { "aria-label": "Sections" }, SECTIONS.map((name) =>
      h("a", { href: route([name.toLowerCase()]), "aria-current": section === name.toLowerCase() ? "page" : undefined }, name))),
    h("div", { class: "status" }, h("span", { id: "age", class: "faint" }, age() && `As of ${age()} ago`),
      session.data?.user && [span("user", session.data.user), h("button", { onClick: leave }, "Sign out")]));
}

// What was drawn before must not stay, under an age that goes on being renewed.
function viewOrFailure() {
  try {
    return page.view();
  } catch (error) {
    reportError(error);
    return notice("bad", "The console failed to draw this page", [String(error)]);
  }
}

// With `whole` false, the page's own content is known not to have changed, and Preact skips it.
function draw(whole = true) {
  const root = document.getElementById("console");
  if (session.error?.status === 401) return render(login(() => location.reload()), root);
  const trouble = warning();
  if (whole) content = h("div", { class: "page", key: page.key }, viewOrFailure());
  render([
    header(),
    h("div", { id: "outage", role: "alert" }, trouble && notice("", trouble[0], [trouble[1]])),
    h("main", { class: trouble ? "stale" : undefined, tabIndex: -1 }, content),
  ], root);
  document.title = `${trouble ? "Out of date · " : ""}${page.title} · Skidway`;
  if (scrollTo && document.documentElement.scrollHeight >= scrollTo + innerHeight - 1) {
    scroll(0, scrollTo);
    scrollTo = 0;
  }
}

function tick() {
  if (document.hidden) return;
  if (session.error?.status !== 401) [session, ...page.feeds].forEach((feed) => feed.poll());
  draw(false);
}

function navigate() {
  page?.leave?.();
  page = Object.assign(pageAt(place()), { key: location.hash });
  scrollTo = history.state?.scrollY;
  history.replaceState({ scrollY: scrollTo ?? 0 }, ""); // An entry with a state is one that the user has come back to.
  scroll(0, 0);
  draw();
  if (document.activeElement === document.body) document.querySelector("main")?.focus({ preventScroll: true });
  tick();
}

history.scrollRestoration = "manual"; // The browser would try before the page has its data.
addEventListener("scrollend", () => history.state && !scrollTo && history.replaceState({ scrollY }, ""));
for (const event of ["wheel", "touchmove", "keydown", "mousedown"]) addEventListener(event, () => (scrollTo = 0), { passive: true });
addEventListener("hashchange", navigate);
addEventListener("storage", () => location.reload()); // Another tab has signed in or out.
document.addEventListener("visibilitychange", tick);
onRedraw(draw);
setInterval(tick, TICK_MS);
navigate();
