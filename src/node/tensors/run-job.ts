import { join } from "node:path";
import { Worker } from "node:worker_threads";
import { Failure } from "../../failure";
import type { JobContext } from "./job-context";
import type { jobs } from "./jobs";

type Jobs = typeof jobs;
export type JobName = keyof Jobs;
type Input<Name extends JobName> = Parameters<Jobs[Name]>[0];
type Part<Name extends JobName> =
  Parameters<Jobs[Name]>[1] extends JobContext<infer Emitted> ? Emitted : never;

export interface JobRequest {
  name: JobName;
  input: unknown;
}

export type JobMessage =
  | { type: "update"; fraction: number; parts: unknown[] }
  | { type: "done"; result: unknown }
  | { type: "failed"; code: string; message: string };

export interface JobOptions<Part> {
  signal?: AbortSignal;
  onProgress?(fraction: number): void;
  /** Gets what the job emitted, in order and in batches. */
  onParts?(parts: Part[]): void;
  /** The folder that holds worker.js: by default, that of the running bundle. */
  dist?: string;
}

/**
 * Runs a job in a thread of its own. One starts in a few hundredths of a second, no job waits
 * behind another, and cancelling just ends the thread, which also closes its files.
 */
export async function runJob<Name extends JobName>(
  name: Name,
  input: Input<Name>,
  { signal, onProgress, onParts, dist = __dirname }: JobOptions<Part<Name>> = {},
): Promise<ReturnType<Jobs[Name]>> {
  if (signal?.aborted) throw cancelled();
  const request: JobRequest = { name, input };
  const worker = new Worker(join(dist, "worker.js"), { workerData: request });
  let cancel = () => {};
  try {
    return await new Promise((resolve, reject) => {
      cancel = () => reject(cancelled());
      signal?.addEventListener("abort", cancel);
      worker.on("error", (error: NodeJS.ErrnoException) =>
        reject(error.code === "ERR_WORKER_OUT_OF_MEMORY" ? outOfMemory() : error),
      );
      worker.on("exit", (code) => reject(new Error(`The worker ended early, with code ${code}.`)));
      worker.on("message", (message: JobMessage) => {
        if (signal?.aborted) return;
        if (message.type === "done") resolve(message.result as ReturnType<Jobs[Name]>);
        else if (message.type === "failed") reject(new Failure(message.code, message.message));
        else {
          if (message.parts.length > 0) onParts?.(message.parts as Part<Name>[]);
          onProgress?.(message.fraction);
        }
      });
    });
  } finally {
    signal?.removeEventListener("abort", cancel);
    void worker.terminate();
  }
}

function cancelled(): Failure {
  return new Failure("cancelled", "Cancelled.");
}

function outOfMemory(): Failure {
  return new Failure(
    "limit-exceeded",
    "Reading this takes more memory than a worker may have. If it is not damaged, save its tensors apart from the rest.",
  );
}
