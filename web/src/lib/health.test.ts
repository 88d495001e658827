import { expect, test } from "vitest";
import { HealthFlag } from "../api/generated";
import {
  describeHealth,
  getMostSevereKind,
  getPillSegments,
  hasNonFinite,
  listNonFiniteKinds,
  sumCounts,
} from "./health";

const NO_STATISTICS = Array<number>(4).fill(Number.NaN);
// The fields are nan, -inf, negative, zero, positive, +inf, min, max, mean and std.
const FINITE = [0, 0, 1, 1, 2, 0, -1, 5, 1.5, 2.3];
const WITH_NAN = [1, 0, 0, 0, 1, 0, 9, 9, 9, 0];
const UNOBSERVED = [-1, -1, -1, -1, -1, -1, ...NO_STATISTICS];
const UNCOUNTED = [-2, -1, -1, -1, -1, -1, ...NO_STATISTICS];

test("sumCounts adds counts, merges min and max, and omits mean and std", () => {
  expect(sumCounts([FINITE, UNOBSERVED, WITH_NAN])).toEqual(
    Float64Array.of(1, 0, 1, 1, 3, 0, -1, 9, Number.NaN, Number.NaN),
  );
});

test("sumCounts returns null if no count was observed", () => {
  expect(sumCounts([])).toBeNull();
  expect(sumCounts([UNOBSERVED])).toBeNull();
});

test("sumCounts preserves an uncounted non-finite value", () => {
  expect(sumCounts([FINITE, UNCOUNTED])).toSatisfy(hasNonFinite);
  expect(sumCounts([WITH_NAN, UNCOUNTED])?.[0]).toBe(1);
});

test.each([
  { health: FINITE, nonFinite: false, text: "1 negative, 1 zero, 2 positive" },
  { health: WITH_NAN, nonFinite: true, text: "1 NaN, 1 positive" },
  { health: UNOBSERVED, nonFinite: false, text: "not observed" },
  { health: UNCOUNTED, nonFinite: true, text: "a non-finite value, kind and count not observed" },
  { health: [0, 0, 0, 0, 0, 0, ...NO_STATISTICS], nonFinite: false, text: "no elements" },
])("describeHealth and hasNonFinite agree on $text", ({ health, nonFinite, text }) => {
  expect(describeHealth(health)).toBe(text);
  expect(hasNonFinite(health)).toBe(nonFinite);
});

test("getPillSegments includes a segment for unobserved counts", () => {
  expect(getPillSegments(UNOBSERVED)).toEqual([{ key: "unobserved", fraction: 1 }]);
  expect(getPillSegments([0, 0, -1, -1, -1, 3, ...NO_STATISTICS])).toEqual([
    { key: "pos-inf", fraction: 0.5 },
    { key: "unobserved", fraction: 0.5 },
  ]);
});

test("NaN is the most severe of the non-finite kinds", () => {
  const flags = HealthFlag.observed | HealthFlag.posInf | HealthFlag.nan;
  expect(listNonFiniteKinds(flags)).toEqual(["NaN", "+inf"]);
  expect(getMostSevereKind(flags)).toBe("nan");
});
