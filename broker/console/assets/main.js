// Shows the page that the address names, and keeps it current while it is in view.

import { Unreachable } from "./api.js";
import { h, link, notice } from "./dom.js";
import { group } from "./group.js";
import { overview } from "./overview.js";
import { records } from "./records.js";
import { topic } from "./topic.js";

const REFRESH_MS = 2000;
const [page, trail, outage, freshness] = ["page", "trail", "outage", "freshness"].map((id) => document.getElementById(id));
let current;

function describe(hash, refreshNow) {
  const [kind, name, part, partition] = hash.slice(2).split("/").map(decodeURIComponent);
  if (kind === "groups" && name) return { trail: [h("span", {}, `group ${name}`)], render: () => group(name) };
  if (kind !== "topics" || !name) return { trail: [], render: overview };
  if (part !== "records") return { trail: [h("span", {}, name)], render: () => topic(name) };
  let browser;
  async function render() {
    browser ??= await records(name, partition ?? 0, refreshNow);
    if (!browser.elements[0].isConnected && current.render === render) page.replaceChildren(...browser.elements);
    await browser.refresh();
  }
  return { trail: [link(name, "topics", name), h("span", {}, "records")], render };
}

async function refresh(view) {
  clearTimeout(view.timer);
  if (view.busy) return void (view.again = true);
  [view.busy, view.again] = [true, false];
  let elements, failure;
  try {
    // Redrawing would take a selection away from someone who is copying.
    if (!view.drawn || (!document.hidden && getSelection().isCollapsed)) elements = await view.render();
  } catch (error) {
    failure = error;
  }
  view.busy = false;
  if (view !== current) return;
  if (elements) page.replaceChildren(...elements.filter(Boolean));
  outage.hidden = !(failure instanceof Unreachable);
  outage.textContent = `The broker at ${location.host} is unreachable, so this page is out of date. Any other broker's console shows the same cluster.`;
  document.getElementById("failure")?.remove();
  if (failure && outage.hidden) page.prepend(h("div", { id: "failure" }, notice("bad", "This page is not current", [failure.message])));
  if (!failure) freshness.textContent = `Updated ${new Date().toLocaleTimeString()}`;
  view.drawn ||= !failure;
  view.timer = setTimeout(() => refresh(view), view.again ? 0 : REFRESH_MS);
}

function navigate() {
  clearTimeout(current?.timer);
  try {
    current = describe(location.hash, () => refresh(current));
  } catch {
    current = describe("", null); // A malformed escape in the address.
  }
  trail.replaceChildren(...current.trail);
  document.title = [...current.trail.map((element) => element.textContent).reverse(), "Skidway"].join(" · ");
  page.replaceChildren();
  refresh(current);
}

addEventListener("hashchange", navigate);
navigate();
