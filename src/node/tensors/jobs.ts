// The work that runs in a worker thread. Inputs, parts and results must be plain data.
import { checkJobs } from "./check-jobs";
import { checkpointJobs } from "./checkpoint-jobs";

export const jobs = { ...checkpointJobs, ...checkJobs };
