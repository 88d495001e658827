import { expect, test } from "vitest";
import { formatDevice, formatExact, formatNumber, getNaturalSortKey, getNodeName, sortByKey } from "./format";

test.each([
  [1.7e-5, "1.7e-5"],
  [0, "0"],
  [100000, "100000"],
  [0.123456, "0.1235"],
  [1e30, "1e30"],
  [Number.NaN, "NaN"],
  [Number.NEGATIVE_INFINITY, "-inf"],
])("formatNumber(%s) returns %s", (value, text) => expect(formatNumber(value)).toBe(text));

test("formatExact uses the precision of the dtype", () => {
  expect(formatExact(Math.fround(0.1), "float32")).toBe("0.1");
  expect(formatExact(Math.fround(0.1), "float64")).toBe("0.10000000149011612");
  expect(formatExact(16777217, "int32")).toBe("16777217");
  expect(formatExact(1, "bool")).toBe("True");
});

test("getNaturalSortKey orders embedded numbers by value", () => {
  expect(sortByKey(["block10", "Block3", "block2"], getNaturalSortKey)).toEqual([
    "block2",
    "Block3",
    "block10",
  ]);
});

test("formatDevice omits only the default job, replica and task", () => {
  expect(formatDevice("/job:localhost/replica:0/task:0/device:CPU:0")).toBe("CPU:0");
  expect(formatDevice("/job:ps/replica:0/task:1/device:CPU:0")).toBe("job:ps/task:1/CPU:0");
});

test("getNodeName removes the output slot", () => {
  expect(getNodeName("a:b/c:12")).toBe("a:b/c");
});
