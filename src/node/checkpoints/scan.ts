import { statSync } from "node:fs";
import { availableParallelism } from "node:os";
import type { Header, TensorEntry } from "../../checkpoint/checkpoint";
import { findDtype } from "../../checkpoint/dtype-names";
import { DTYPES, type Element } from "../../numeric/dtypes";
import { mergeStatistics, type Statistics } from "../../numeric/statistics";
import { elementCount } from "../../numeric/tensor";
import type { ScanPart, Sharing } from "../tensors/checkpoint-jobs";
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

type Piece = Extract<ScanPart, { piece: number }>;

/** More would only compete for the disk, and with the trainer. */
const MAX_WORKERS = 4;
/** A worker takes as long to start as this takes to read. */
const BYTES_PER_WORKER = 128 * 2 ** 20;
/** Every worker holds a listing of its own. */
const MAX_LISTED_IN_ALL = 400_000;

/** Lists a checkpoint in one worker. With `stats`, others join it in reading the values. */
export async function scanCheckpoint(location: Location, options: ScanOptions = {}): Promise<Scan> {
  const { stats, head, dist, onProgress } = options;
  const sharing = stats ? newSharing() : undefined;
  const scan = { tensors: [], statistics: [], first: [] } as unknown as Scan;
  const unfinished = new Map<number, { pieces: Statistics[]; left: number }>();
  /** Pieces wait here until the listing is whole, since a worker may be ahead of it. */
  const arrived: Piece[] = [];
  const workers: Promise<void>[] = [];
  const stop = new AbortController();
  const signal = AbortSignal.any([stop.signal, ...(options.signal ? [options.signal] : [])]);
  let [values, valuesRead] = [0, 0];

  function start(): void {
    const lists = workers.length === 0;
    const worker = runJob("scan", { location, head, lists, sharing }, { signal, dist, onParts });
    // The first failure ends the others, and is the one that is reported.
    workers.push(worker.catch((error: unknown) => stop.abort(error)));
  }

  function onParts(parts: ScanPart[]): void {
    const listed = scan.tensors.length;
    for (const part of parts) {
      if ("header" in part) {
        scan.header = part.header;
        options.onHeader?.(part.header);
      } else if ("entry" in part) {
        scan.tensors.push(part.entry);
        scan.first.push(part.first);
        scan.statistics.push(undefined);
        if (!part.entry.absent) values += elementCount(part.entry.shape);
      } else arrived.push(part);
    }
    if (scan.tensors.length > listed) options.onTensors?.(scan.tensors.slice(listed));
    if (scan.tensors.length === 0 || scan.tensors.length < scan.header.count) return;
    if (stats && "path" in location) while (workers.length < workersFor(scan.header)) start();

    const measured: [number, Statistics][] = [];
    for (const piece of arrived.splice(0)) {
      valuesRead += piece.statistics.count;
      const whole = addPiece(piece);
      if (whole) measured.push([piece.tensor, whole]);
    }
    if (measured.length > 0) options.onStatistics?.(measured);
    onProgress?.(valuesRead / Math.max(values, 1));
  }

  /** Pieces are merged in their own order, so that sums do not depend on which worker was first. */
  function addPiece({ tensor, piece, of, statistics }: Piece) {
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
  // A large file is sure to need a second worker, which need not wait for the first to start.
  if (stats && workersFor({ size: fileSize(location), count: 1 }) > 1) start();
  for (const worker of workers) await worker;
  stop.signal.throwIfAborted();
  return scan;
}

function newSharing(): Sharing {
  return {
    claims: new Int32Array(new SharedArrayBuffer(4)),
    found: new BigInt64Array(new SharedArrayBuffer(16)).fill(-1n),
  };
}

function fileSize(location: Location): number {
  try {
    return "path" in location ? statSync(location.path).size : 0;
  } catch {
    // The first worker will say what is wrong with the path.
    return 0;
  }
}

function workersFor({ size, count }: Pick<Header, "size" | "count">): number {
  return Math.floor(
    Math.min(
      MAX_WORKERS,
      availableParallelism(),
      size / BYTES_PER_WORKER,
      MAX_LISTED_IN_ALL / count,
    ),
  );
}
