// Numbers and times, for people.

const TIME_UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
const grouped = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const number = (value) => grouped.format(value);
export const brief = (value) => compact.format(value);
export const count = (value, noun) => `${number(value)} ${noun}${Number(value) === 1 ? "" : "s"}`;
export const enumName = (value, prefix) => String(value).replace(prefix, "").replaceAll("_", " ").toLowerCase();

// Each is undefined if one of the values is, since the rest would pass for the whole.
const ifWhole = (combine) => (values) => (values.includes(undefined) ? undefined : values.map(Number).reduce((a, b) => combine(a, b), 0));
export const total = ifWhole((a, b) => a + b);
export const greatest = ifWhole(Math.max);

function scaled(value, units) {
  const [size, unit] = units.findLast(([size]) => value >= size) ?? units[0];
  return `${Number((value / size).toPrecision(value / size >= 1000 ? 4 : 3))} ${unit}`;
}

export const bytes = (value) =>
  scaled(Math.round(value), ["B", "KiB", "MiB", "GiB", "TiB"].map((unit, power) => [1024 ** power, unit]));

export function duration(seconds) {
  if (seconds < 59.5) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  const whole = Math.round(seconds), place = TIME_UNITS.findIndex(([size]) => whole >= size);
  const [[size, unit], [nextSize, nextUnit]] = TIME_UNITS.slice(place), rest = Math.floor((whole % size) / nextSize);
  return `${number(Math.floor(whole / size))} ${unit}${rest ? ` ${rest} ${nextUnit}` : ""}`;
}

export const minutesEast = (ms) => -new Date(Number(ms)).getTimezoneOffset();

export function zoneAt(ms) {
  const minutes = minutesEast(ms), two = (value) => String(Math.trunc(Math.abs(value))).padStart(2, "0");
  return `${minutes < 0 ? "-" : "+"}${two(minutes / 60)}:${two(minutes % 60)}`;
}

// In the browser's zone.
export function timestamp(ms) {
  const date = new Date(Number(ms) + minutesEast(ms) * 60_000);
  return ms < 0 || Number.isNaN(date.getTime()) ? "no time" : date.toISOString().replace("T", " ").replace("Z", "");
}
