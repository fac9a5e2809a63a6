// A record's bytes as text: JSON laid out, and what is not text as hex.

import { h, span } from "./dom.js";
import { bytes } from "./format.js";

const HEX_ROW = 16;

export const toBytes = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
export const toBase64 = (text) => btoa(String.fromCharCode(...new TextEncoder().encode(text)));

// Token by token. Parsing and printing it again would round long numbers and drop repeated keys.
function layOut(json) {
  let depth = 0;
  const newline = () => "\n" + "  ".repeat(Math.min(depth, 30));
  return json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") return depth++, token + newline();
    if (token === "}" || token === "]") return depth--, newline() + token;
    return token === "," ? token + newline() : token === ":" ? ": " : token.trim();
  });
}

const pairs = (data) => Array.from(data, (byte) => byte.toString(16).padStart(2, "0")).join(" ");

function hexDump(data) {
  return Array.from({ length: Math.ceil(data.length / HEX_ROW) }, (_, row) => {
    const some = data.subarray(row * HEX_ROW, (row + 1) * HEX_ROW);
    const letters = String.fromCharCode(...some).replace(/[^ -~]/g, ".");
    return `${(row * HEX_ROW).toString(16).padStart(8, "0")}  ${pairs(some).padEnd(3 * HEX_ROW)} ${letters}`;
  }).join("\n");
}

// Null unless it is text. The last character of data that was cut may be incomplete.
export function asText(data, isCut = false) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(data, { stream: isCut });
    return /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]/.test(text) ? null : text;
  } catch {
    return null;
  }
}

// Gives { kind, text } of at most `limit` bytes.
export function laidOut(data, limit) {
  const some = data.subarray(0, limit), text = asText(some, data.length > limit);
  if (text === null) return { kind: "hex", text: hexDump(some) };
  try {
    if (typeof JSON.parse(text) === "object") return { kind: "JSON", text: layOut(text) };
  } catch {
    // Not JSON, so it is shown as it is.
  }
  return { kind: "text", text };
}

// For a list. A tag says what the text cannot: null, empty, hex, or that there is more.
export function preview(base64, wholeBytes, mayBeCut = false) {
  if (base64 === undefined) return span("tag", "null");
  const data = toBytes(base64), isCut = data.length < wholeBytes, text = asText(data, isCut || mayBeCut);
  if (!data.length) return span("tag", "empty");
  return [text === null && span("tag", "hex"), isCut && span("tag", `start of ${bytes(wholeBytes)}`), h("pre", null, text ?? pairs(data))];
}
