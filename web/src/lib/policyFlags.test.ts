import { expect, test } from "vitest";
import { PolicyFlag } from "../api/generated";
import { getCoverage, predictPolicyFlags } from "./policyFlags";

const { watchable, watched, breakpoint } = PolicyFlag;
const FLAGS = Uint8Array.of(0, watchable, watchable | watched | breakpoint);

test.each([
  [[0], "unwatchable"],
  [[0, 1], "none"],
  [[1, 2], "some"],
  [[0, 2], "all"],
])("getCoverage of nodes %j is %s", (nodes, expected) => {
  expect(getCoverage(FLAGS, nodes, breakpoint)).toBe(expected);
});

test("predictPolicyFlags sets a breakpoint on watchable nodes only, in a copy", () => {
  expect([...predictPolicyFlags(FLAGS, [0, 1], { pause: true })]).toEqual([0, FLAGS[2], FLAGS[2]]);
  expect(FLAGS[1]).toBe(watchable);
});

test("predictPolicyFlags keeps the watch when only the breakpoint is removed", () => {
  expect(predictPolicyFlags(FLAGS, [2], { pause: false })[2]).toBe(watchable | watched);
  expect(predictPolicyFlags(FLAGS, [2], { pause: false, keep: "nothing" })[2]).toBe(watchable);
});
