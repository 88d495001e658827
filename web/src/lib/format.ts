/** Formats numbers, shapes and names for display. */

function formatNonFinite(value: number): string {
  return Number.isNaN(value) ? "NaN" : value > 0 ? "+inf" : "-inf";
}

/** Format `value` with at most `digits` significant digits. Only zero is formatted as 0. */
export function formatNumber(value: number, digits = 4): string {
  if (!Number.isFinite(value)) return formatNonFinite(value);
  const magnitude = Math.abs(value);
  if (Number.isInteger(value) && magnitude < 1e6) return String(value);
  if (magnitude >= 1e-3 && magnitude < 1e6) return String(Number(value.toPrecision(digits)));
  return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
}

/** Return the shortest text that parses back to the same `value` in `dtype`. */
export function formatExact(value: number, dtype: string): string {
  if (!Number.isFinite(value)) return formatNonFinite(value);
  if (dtype === "bool") return value ? "True" : "False";
  if (dtype === "float64" || !dtype.includes("float")) return String(value);
  for (let digits = 1; digits < 10; digits++) {
    const rounded = Number(value.toPrecision(digits));
    if (Math.fround(rounded) === value) return String(rounded);
  }
  return String(value);
}

/** Format `count` with thousands separators. */
export function formatInteger(count: number): string {
  return count.toLocaleString("en-US");
}

/** Format `count` followed by `noun`, or by `pluralNoun` unless `count` is 1. */
export function formatCount(count: number, noun: string, pluralNoun = `${noun}s`): string {
  return `${formatInteger(count)} ${count === 1 ? noun : pluralNoun}`;
}

/** Format `shape` as "[2, 3]", or as "scalar" if it is empty. */
export function formatShape(shape: readonly number[]): string {
  return shape.length ? `[${shape.join(", ")}]` : "scalar";
}

/** Return the last component of `path`, which may use either path separator. */
export function getBaseName(path: string): string {
  return path.slice(Math.max(path.lastIndexOf("/"), path.lastIndexOf("\\")) + 1);
}

/** Return the shortest suffix of `path` that distinguishes it from the rest of `allPaths`. */
export function shortenPath(path: string, allPaths: readonly string[]): string {
  const components = path.split("/");
  for (let count = 1; count < components.length; count++) {
    const suffix = components.slice(-count).join("/");
    if (!allPaths.some((other) => other !== path && other.endsWith(`/${suffix}`))) return suffix;
  }
  return path;
}

/**
 * Shorten `device`: `/job:localhost/replica:0/task:0/device:CPU:0` becomes `CPU:0`. A cluster's job and task
 * are kept.
 */
export function formatDevice(device: string): string {
  const abbreviation = device
    .replace("/job:localhost/replica:0/task:0", "")
    .replace("/replica:0", "")
    .replace("/device:", "/");
  return abbreviation.replace(/^\//, "") || "default device";
}

/** Return `tensor` without its output slot. */
export function getNodeName(tensor: string): string {
  return tensor.replace(/:\d+$/, "");
}

/** Return `op`, or "" if the node's `name` already states it. */
export function formatOpType(name: string, op: string): string {
  return name.replace(/_\d+$/, "") === op ? "" : op;
}

/** Return a key for `name` whose lexicographic order puts `block2` before `block10`. */
export function getNaturalSortKey(name: string): string {
  return name.toLowerCase().replace(/\d+/g, (digits) => `0${String.fromCharCode(digits.length)}${digits}`);
}

/** Return a sorted copy of `items`, calling `getKey` once for each item. */
export function sortByKey<T>(items: readonly T[], getKey: (item: T) => string | number): T[] {
  return items
    .map((item) => ({ item, key: getKey(item) }))
    .sort((a, b) => (a.key < b.key ? -1 : a.key > b.key ? 1 : 0))
    .map(({ item }) => item);
}

/** Format the Unix time `seconds` as local time, including the date unless it is today. */
export function formatTimestamp(seconds: number): string {
  const time = new Date(seconds * 1000);
  return time.toLocaleString(undefined, {
    ...(time.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" }),
    hour: "2-digit",
    minute: "2-digit",
    second: "2-digit",
    hour12: false,
  });
}
