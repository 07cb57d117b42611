import { availableParallelism } from "node:os";
import type { Header, TensorEntry } from "../../checkpoint/checkpoint";
import { findDtype } from "../../checkpoint/dtype-names";
import { DTYPES, type Element } from "../../numeric/dtypes";
import { mergeStatistics, type Statistics } from "../../numeric/statistics";
import { elementCount } from "../../numeric/tensor";
import type { ScanPart } from "../tensors/checkpoint-jobs";
import type { Location } from "../tensors/location";
import { type JobOptions, runJob } from "../tensors/run-job";

export type WorkOptions = Omit<JobOptions<never>, "onParts">;

export interface Scan {
  header: Header;
  tensors: TensorEntry[];
  /** These two go by a tensor's place in `tensors`. */
  statistics: (Statistics | undefined)[];
  first: (Element[] | undefined)[];
}

export interface ScanOptions extends WorkOptions {
  stats?: boolean;
  head?: number;
  onHeader?(header: Header): void;
  onTensors?(tensors: TensorEntry[]): void;
  onStatistics?(measured: [place: number, statistics: Statistics][]): void;
}

/** More would only compete for the disk, and with the trainer. */
const MAX_WORKERS = 4;
/** A worker takes as long to start as this takes to read. */
const BYTES_PER_WORKER = 128 * 2 ** 20;
/** Every worker holds a listing of its own. */
const MAX_LISTED_IN_ALL = 400_000;

/** Lists a checkpoint in one worker. With `stats`, others join it in reading the values. */
export async function scanCheckpoint(location: Location, options: ScanOptions = {}): Promise<Scan> {
  const { stats, head, dist, onProgress } = options;
  const claims = stats ? new Int32Array(new SharedArrayBuffer(4)) : undefined;
  const scan = { tensors: [], statistics: [], first: [] } as unknown as Scan;
  const unfinished = new Map<number, { pieces: Statistics[]; left: number }>();
  const workers: Promise<void>[] = [];
  const stop = new AbortController();
  const signal = AbortSignal.any([stop.signal, ...(options.signal ? [options.signal] : [])]);
  let [values, valuesRead] = [0, 0];

  function start(seen?: Header): void {
    const worker = runJob("scan", { location, head, claims, seen }, { signal, dist, onParts });
    // The first failure ends the others, and is the one that is reported.
    workers.push(worker.catch((error: unknown) => stop.abort(error)));
  }

  function onParts(parts: ScanPart[]): void {
    const listed = scan.tensors.length;
    const measured: [number, Statistics][] = [];
    for (const part of parts) {
      if ("header" in part) {
        scan.header = part.header;
        options.onHeader?.(part.header);
      } else if ("entry" in part) {
        scan.tensors.push(part.entry);
        scan.first.push(part.first);
        scan.statistics.push(undefined);
        if (!part.entry.absent) values += elementCount(part.entry.shape);
      } else {
        valuesRead += part.statistics.count;
        const whole = addPiece(part);
        if (whole) measured.push([part.tensor, whole]);
      }
    }
    if (scan.tensors.length > listed) {
      options.onTensors?.(scan.tensors.slice(listed));
      const isListed = scan.tensors.length === scan.header.count;
      if (isListed && stats && "path" in location) {
        while (workers.length < workersFor(scan.header)) start(scan.header);
      }
    }
    if (measured.length > 0) options.onStatistics?.(measured);
    onProgress?.(valuesRead / Math.max(values, 1));
  }

  /** Pieces are merged in their own order, so that sums do not depend on which worker was first. */
  function addPiece({ tensor, piece, of, statistics }: Extract<ScanPart, { piece: number }>) {
    const state = unfinished.get(tensor) ?? { pieces: [], left: of };
    state.pieces[piece] = statistics;
    unfinished.set(tensor, state);
    if (--state.left > 0) return undefined;
    unfinished.delete(tensor);
    const { dtype, shape } = scan.tensors[tensor] as TensorEntry;
    scan.statistics[tensor] = mergeStatistics(
      { dtype: findDtype(dtype) ?? DTYPES.uint8, shape },
      state.pieces,
    );
    return scan.statistics[tensor];
  }

  start();
  for (const worker of workers) await worker;
  stop.signal.throwIfAborted();
  return scan;
}

function workersFor({ size, count }: Header): number {
  return Math.floor(
    Math.min(
      MAX_WORKERS,
      availableParallelism(),
      size / BYTES_PER_WORKER,
      MAX_LISTED_IN_ALL / count,
    ),
  );
}
