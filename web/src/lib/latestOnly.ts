/**
 * Return a function that submits jobs, which run one at a time. Of the jobs submitted while one runs, only
 * the last is kept. Jobs must handle their own errors.
 */
export function createLatestOnlyQueue(): (job: () => Promise<void>) => void {
  let isRunning = false;
  let pendingJob: (() => Promise<void>) | null = null;

  async function drainJobs() {
    isRunning = true;
    try {
      while (pendingJob) {
        const job = pendingJob;
        pendingJob = null;
        await job();
      }
    } finally {
      isRunning = false;
    }
  }

  return (job) => {
    pendingJob = job;
    if (!isRunning) void drainJobs();
  };
}
