import { expect, test } from "vitest";
import { buildLinePath, findNearestIndex, getFiniteRange } from "./plot";

test("getFiniteRange ignores non-finite values", () => {
  const values = [Number.NEGATIVE_INFINITY, 2, Number.NaN, -3];
  expect(getFiniteRange(values, values)).toEqual([-3, 2]);
  expect(getFiniteRange([Number.NaN], [Number.NaN])).toBeNull();
});

test("getFiniteRange returns a range whose width does not overflow", () => {
  const range = getFiniteRange([-Number.MAX_VALUE], [Number.MAX_VALUE]);
  expect(range && range[1] - range[0]).toSatisfy(Number.isFinite);
});

test("buildLinePath starts a new subpath after a non-finite value", () => {
  const path = buildLinePath([0, 1, 2, 3], [5, 6, Number.NaN, 7], (value) => value);
  expect(path).toBe("M0.0,5.0L1.0,6.0h0M3.0,7.0h0");
});

test("findNearestIndex accepts unsorted positions", () => {
  expect(findNearestIndex([10, 0, 4], 5)).toBe(2);
});
