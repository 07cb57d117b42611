// The thread that `runJob` starts. It runs one job and ends.
import { parentPort, workerData } from "node:worker_threads";
import { asFailure } from "../failure";
import { loadBfloat16Kernel } from "./tensors/bfloat16-kernel";
import type { JobContext } from "./tensors/job-context";
import { jobs } from "./tensors/jobs";
import { loadKernels } from "./tensors/kernels";
import type { JobMessage, JobRequest } from "./tensors/run-job";

/** Often enough for a progress bar, and seldom enough that no page drowns in messages. */
const UPDATE_INTERVAL_MS = 100;

/** Larger messages would keep the receiving thread busy for longer than a frame. */
const MAX_PARTS = 2000;

const post = (message: JobMessage) => parentPort?.postMessage(message);

const parts: unknown[] = [];
let fraction = 0;
let nextUpdate = 0;

function update(): void {
  post({ type: "update", fraction, parts: parts.splice(0) });
  nextUpdate = performance.now() + UPDATE_INTERVAL_MS;
}

function updateIfDue(): void {
  if (parts.length >= MAX_PARTS || performance.now() >= nextUpdate) update();
}

try {
  const { name, input } = workerData as JobRequest;
  const job = jobs[name] as (input: unknown, context: JobContext<unknown>) => unknown;
  const result = job(input, {
    kernels: loadKernels(__dirname),
    bfloat16: loadBfloat16Kernel(__dirname),
    progress(done) {
      fraction = done;
      updateIfDue();
    },
    emit(part, isUrgent) {
      parts.push(part);
      if (isUrgent) update();
      else updateIfDue();
    },
  });
  fraction = 1;
  update();
  post({ type: "done", result });
} catch (error) {
  const { code, message } = asFailure(error);
  post({ type: "failed", code, message });
}
