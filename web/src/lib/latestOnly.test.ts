import { expect, test } from "vitest";
import { createLatestOnlyQueue } from "./latestOnly";

test("the queue runs only the last job that is submitted while another runs", async () => {
  const submitJob = createLatestOnlyQueue();
  const [firstJob, lastJob] = [Promise.withResolvers<void>(), Promise.withResolvers<void>()];
  const startedJobs: string[] = [];
  submitJob(() => {
    startedJobs.push("first");
    return firstJob.promise;
  });
  submitJob(async () => void startedJobs.push("superseded"));
  submitJob(async () => {
    startedJobs.push("last");
    lastJob.resolve();
  });
  expect(startedJobs).toEqual(["first"]);
  firstJob.resolve();
  await lastJob.promise;
  expect(startedJobs).toEqual(["first", "last"]);
});
