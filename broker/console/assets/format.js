// Numbers, times and record contents, for people.

const SHOWN_BYTES = 16384;
const HEX_BYTES = 512;
const grouped = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const number = (value) => (value === undefined ? "–" : grouped.format(value));
export const brief = (value) => compact.format(value);
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const sum = (items, field) => items.reduce((total, item) => total + Number(item[field] ?? 0), 0);

function scaled(value, units) {
  const [size, unit] = units.findLast(([size]) => value >= size) ?? units[0];
  return `${Number((value / size).toPrecision(value / size >= 1000 ? 4 : 3))} ${unit}`;
}

export const bytes = (value) =>
  scaled(Math.round(value), ["B", "KiB", "MiB", "GiB", "TiB"].map((unit, power) => [1024 ** power, unit]));
export const duration = (seconds) =>
  seconds === undefined ? "–" : scaled(Number(seconds.toFixed(1)), [[1, "s"], [60, "min"], [3600, "h"], [86400, "d"]]);

export function timestamp(ms) {
  const date = new Date(Number(ms));
  return ms < 0 || Number.isNaN(date.getTime()) ? "–" : date.toISOString().replace("T", " ").replace("Z", "");
}

// Lays valid JSON out token by token. Parsing and printing it again would round long numbers and drop repeated keys.
function layOut(json) {
  let depth = 0;
  const newline = () => "\n" + "  ".repeat(Math.min(depth, 30));
  return json.replace(/"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") return depth++, token + newline();
    if (token === "}" || token === "]") return depth--, newline() + token;
    return token === "," ? token + newline() : token === ":" ? ": " : token.trim();
  });
}

function hex(data) {
  const pairs = Array.from(data.subarray(0, HEX_BYTES), (byte) => byte.toString(16).padStart(2, "0"));
  return pairs.map((pair, index) => pair + (index % 16 === 15 ? "\n" : " ")).join("").trimEnd();
}

// From base64 to { tag, text }, where the tag says what the text cannot: null, empty, binary or cut short.
export function content(base64) {
  if (base64 === undefined) return { tag: "null", text: "" };
  const data = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  if (!data.length) return { tag: "empty", text: "" };
  let text = null;
  try {
    text = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(data);
  } catch {
    // Not UTF-8, so it is shown as hex.
  }
  if (text === null || /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]/.test(text)) {
    return { tag: `hex, ${data.length > HEX_BYTES ? `first ${HEX_BYTES} B of ` : ""}${bytes(data.length)}`, text: hex(data) };
  }
  if (text.length > SHOWN_BYTES) return { tag: `start of ${bytes(data.length)}`, text: text.slice(0, SHOWN_BYTES) };
  try {
    if (typeof JSON.parse(text) === "object") return { text: layOut(text) };
  } catch {
    // Not JSON, so it is shown as it is.
  }
  return { text };
}
