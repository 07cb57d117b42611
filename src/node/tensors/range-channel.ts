// A worker's reads block, and a trainer's socket belongs to the main thread. So the worker asks
// over a channel, and sleeps until the main thread has put the answer into shared memory.
import { randomUUID } from "node:crypto";
import { BroadcastChannel } from "node:worker_threads";
import { asFailure, Failure } from "../../failure";

interface RangeRequest {
  tensor: string;
  offset: number;
  length: number;
  /** Two int32s, the state and the length of a failure's JSON; then the bytes, or that JSON. */
  shared: SharedArrayBuffer;
}

const State = { asked: 0, heard: 1, answered: 2, failed: 3 } as const;
const HEADER_BYTES = 8;
const FAILURE_BYTES = 8192;
/** How long a silent channel is given before it is taken to be closed. */
const HEARING_MS = 10_000;

export interface RangeServer {
  channel: string;
  close(): void;
}

export function serveRanges(
  read: (tensor: string, offset: number, length: number) => Promise<Uint8Array>,
): RangeServer {
  const channel = new BroadcastChannel(randomUUID());
  channel.unref();
  channel.onmessage = async (event) => {
    const { tensor, offset, length, shared } = (event as { data: RangeRequest }).data;
    const header = new Int32Array(shared, 0, 2);
    const body = new Uint8Array(shared, HEADER_BYTES);
    const announce = (state: number) => {
      Atomics.store(header, 0, state);
      Atomics.notify(header, 0);
    };
    announce(State.heard);
    try {
      body.set(await read(tensor, offset, length));
      announce(State.answered);
    } catch (error) {
      const { code, message } = asFailure(error);
      const json = Buffer.from(JSON.stringify({ code, message: message.slice(0, 1000) }));
      body.set(json);
      header[1] = json.length;
      announce(State.failed);
    }
  };
  return { channel: channel.name, close: () => channel.close() };
}

/** For a worker. It waits for as long as the trainer's step takes; cancelling ends the thread. */
export function fetchRange(name: string, tensor: string, offset: number, length: number) {
  const shared = new SharedArrayBuffer(HEADER_BYTES + Math.max(length, FAILURE_BYTES));
  const header = new Int32Array(shared, 0, 2);
  const channel = new BroadcastChannel(name);
  try {
    channel.postMessage({ tensor, offset, length, shared } satisfies RangeRequest);
    if (Atomics.wait(header, 0, State.asked, HEARING_MS) === "timed-out") {
      throw new Failure("closed", "The trainer's state is no longer open. Open it again.");
    }
    Atomics.wait(header, 0, State.heard);
  } finally {
    channel.close();
  }
  if (Atomics.load(header, 0) === State.answered)
    return new Uint8Array(shared, HEADER_BYTES, length);
  const { code, message } = JSON.parse(Buffer.from(shared, HEADER_BYTES, header[1]).toString());
  throw new Failure(code, message);
}
