// One answer of the broker, kept current while the tab is in view. It knows its own age, and why it is not newer.

import { call, Refusal } from "./api.js";
import { redraw } from "./place.js";

const LEAST_PAUSE_MS = 2000, LONGEST_PAUSE_MS = 120_000, LATE_MS = 4000;
// So that each feed takes a 250th of one of the broker's cores.
const PAUSE_PER_CPU_MS = 250;

export class Feed {
  data = undefined;
  error = undefined;
  // When the question was sent that `data` answers.
  askedAt = undefined;
  #ask;
  #longestPause;
  #dueAt = 0;
  #busy = false;

  // `ask` gets the last data, and resolves as `ask` in api.js does.
  constructor(ask, longestPause = LONGEST_PAUSE_MS) {
    this.#ask = ask;
    this.#longestPause = longestPause;
  }

  static of = (name, request, longestPause) => new Feed(() => call(name, request), longestPause);

  get isStale() {
    return this.data !== undefined && (this.error !== undefined || Date.now() > this.#dueAt + LATE_MS);
  }

  async poll() {
    const began = Date.now();
    if (this.#busy || began < this.#dueAt) return;
    this.#busy = true;
    let pause = LEAST_PAUSE_MS;
    try {
      const [data, cpuMs] = await this.#ask(this.data);
      Object.assign(this, { data, error: undefined, askedAt: began });
      pause = Math.min(this.#longestPause, Math.max(pause, cpuMs * PAUSE_PER_CPU_MS));
    } catch (error) {
      this.error = error;
      // What is gone, or may no longer be seen, must not stay on the page.
      if (error instanceof Refusal && error.status < 500) this.data = this.askedAt = undefined;
      if (error.status === 403) pause = 15 * LEAST_PAUSE_MS; // Each refusal is a line in the audit log.
    }
    this.#dueAt = Date.now() + pause;
    this.#busy = false;
    redraw();
  }
}
