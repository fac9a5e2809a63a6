// Searching a topic. The broker does one bounded step at a time, and a cursor says where the next begins.

import { ask, Refusal } from "./api.js";
import { toBase64 } from "./content.js";
import { minutesEast, timestamp, zoneAt } from "./format.js";
import { redraw } from "./place.js";

export const PAGE = 50;
const PREVIEW_BYTES = 300;
// A search pauses after this much, so that one which finds nothing does not read a whole disk unasked.
const PAUSE_BYTES = 1024 ** 3, PAUSE_MS = 30_000;

export const searchStep = (request, cursor, { newer = false, signal } = {}) =>
  ask("search", { request: JSON.stringify(request), ...(newer && { newer }) }, { body: cursor, signal });

const isOffset = (text) => /^(\d{1,18}|\d{1,3}([,_]\d{3}){1,5})$/.test(text);

async function timeOf(text) {
  const read = async (minutes) => (await ask("time", { text, minutes }))[0].ms;
  const first = await read(minutesEast(Date.now()));
  return minutesEast(first) === minutesEast(Date.now()) ? first : read(minutesEast(first));
}

// "2h ago" becomes the time that it is now, so that a link goes on meaning the same.
export async function pinned(text) {
  if (!text || isOffset(text)) return text;
  const ms = await timeOf(text);
  return timestamp(ms).replace(/\.000$/, "") + zoneAt(ms);
}

async function bound(text) {
  if (!text) return undefined;
  return isOffset(text) ? { offset: text.replace(/[,_]/g, "") } : { timestampMs: await timeOf(text) };
}

export async function requestFor(topic, { partition, key, contains, header, from, until, order }) {
  const [name, value] = header?.split(/=(.*)/s) ?? [];
  if (partition && !/^\d{1,9}$/.test(partition)) throw new Refusal(400, { error: `the partition is "${partition}": give its number, or none for all` });
  return {
    topic,
    partitions: partition ? [Number(partition)] : [],
    key: key && toBase64(key),
    contains: contains && toBase64(contains),
    ignoreCase: true,
    headers: name ? [{ name, value: value === undefined ? undefined : toBase64(value) }] : [],
    start: await bound(from),
    until: await bound(until),
    backward: order !== "oldest",
    merge: true,
    maxRecords: PAGE,
    previewBytes: PREVIEW_BYTES,
  };
}

// One page of results. It serves as a feed that is asked once.
export class Search {
  records = [];
  // The last step's reply.
  step = undefined;
  error = undefined;
  askedAt = undefined;
  searched = 0;
  deleted = 0;
  isStale = false;
  #request;
  #cursor;
  #running = null;
  #started = false;

  constructor(request, cursor) {
    this.#request = request;
    this.#cursor = cursor;
  }

  get isRunning() {
    return this.#running !== null || !this.#started;
  }

  get isFinished() {
    return Boolean(this.step?.done) || this.records.length >= PAGE;
  }

  poll() {
    if (!this.#started) this.run();
  }

  cancel() {
    this.#running?.abort();
  }

  async run() {
    const { signal } = (this.#running = new AbortController()), began = Date.now();
    [this.#started, this.error] = [true, undefined];
    try {
      const request = await this.#request();
      for (let scanned = 0; !this.isFinished && scanned < PAUSE_BYTES && Date.now() - began < PAUSE_MS;) {
        redraw();
        [this.step] = await searchStep({ ...request, maxRecords: PAGE - this.records.length }, this.#cursor, { signal });
        this.records = [...this.records, ...this.step.records];
        this.#cursor = this.step.cursor;
        this.askedAt ??= began;
        this.searched += Number(this.step.searchedOffsets);
        this.deleted += Number(this.step.deletedOffsets);
        scanned += Number(this.step.scannedBytes);
      }
    } catch (error) {
      if (!signal.aborted) this.error = error;
    }
    this.#running = null;
    redraw();
  }
}
