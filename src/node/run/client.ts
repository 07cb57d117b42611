import * as v from "valibot";
import type { WebSocket } from "ws";
import { Failure } from "../../failure";
import type { Binding } from "../../protocol/debug-wire";
import type { RunEvent } from "../../protocol/events";
import {
  BINARY_HEADER_BYTES,
  METHODS,
  type Method,
  type Params,
  PROTOCOL_VERSION,
  ProbeMessageSchema,
  type Result,
} from "../../protocol/wire";
import { parseEvent, parseJson } from "../../run/record";
import { type Address, parseUrl } from "./address";
import * as failures from "./connection-failures";
import { openSocket } from "./socket";

const CONNECT_TIMEOUT_MS = 15_000;

const SequencedSchema = v.object({ seq: v.number() });

interface PendingRequest {
  resolve(result: unknown): void;
  reject(failure: Failure): void;
  /** Takes the binary frames that come before the result. */
  chunks?: Buffer[];
}

/** One connection to one probe. */
export class ProbeClient {
  /** Resolves when the connection ends, for any reason. */
  readonly closed: Promise<void>;
  /** The id of the process at the other end. Empty until it has answered `hello`. */
  process = "";
  /** The `seq` of the first event that has not come yet. */
  nextSeq = 0;
  /** When anything last came, a ping included, on the clock of `performance.now()`. */
  heardAt = performance.now();
  /** Hears where this connection's breakpoints stand, whenever that changes. */
  onBound?: (bindings: Binding[]) => void;
  /** Hears how much of a long request is done, from 0 to 1. */
  onProgress?: (fraction: number) => void;

  private readonly pending = new Map<number, PendingRequest>();
  private nextId = 1;
  private closeCause?: Failure;
  private onEvents?: (events: unknown[]) => void;

  private constructor(
    private readonly socket: WebSocket,
    readonly host: string,
  ) {
    socket.on("ping", () => {
      this.heardAt = performance.now();
    });
    socket.on("message", (data: Buffer, isBinary) => {
      this.heardAt = performance.now();
      if (isBinary) this.receiveChunk(data);
      else this.receive(parseJson(data.toString()));
    });
    this.closed = new Promise((resolve) => {
      socket.on("close", () => {
        this.close();
        resolve();
      });
    });
  }

  static async connect(address: Address, timeoutMs = CONNECT_TIMEOUT_MS): Promise<ProbeClient> {
    const deadline = AbortSignal.timeout(timeoutMs);
    const client = new ProbeClient(await openSocket(address, deadline), parseUrl(address.url).host);
    const giveUp = () => client.close(failures.noAnswer(client.host));
    deadline.addEventListener("abort", giveUp);
    try {
      const { protocol, process } = await client.request("hello", { protocol: PROTOCOL_VERSION });
      if (protocol > PROTOCOL_VERSION) throw failures.probeIsNewer(client.host);
      if (protocol < PROTOCOL_VERSION) throw failures.probeIsOlder(client.host);
      client.process = process;
      return client;
    } catch (error) {
      client.close();
      // Every probe knows `hello`, so any other refusal comes from some other JSON-RPC server.
      const foreign = error instanceof Failure && error.code === "refused";
      throw foreign ? failures.notAProbe(client.host) : error;
    } finally {
      deadline.removeEventListener("abort", giveUp);
    }
  }

  get isOpen(): boolean {
    return !this.closeCause;
  }

  request<M extends Method>(
    method: M,
    params: Params<M>,
    signal?: AbortSignal,
  ): Promise<Result<M>> {
    return this.send(method, params, { signal });
  }

  /** Passes on every event whose `seq` is at least `from`. Resolves once the history is through. */
  async subscribe(from: number, onEvent: (event: RunEvent) => void): Promise<void> {
    this.nextSeq = from;
    let onBatch = () => {};
    this.onEvents = (batch) => {
      for (const json of batch) {
        if (v.is(SequencedSchema, json)) this.nextSeq = json.seq + 1;
        const event = parseEvent(json);
        if (typeof event !== "string") onEvent(event);
      }
      onBatch();
    };
    const { next } = await this.request("subscribe", { from });
    const caughtUp = new Promise<void>((resolve) => {
      onBatch = () => this.nextSeq >= next && resolve();
      onBatch();
    });
    await Promise.race([caughtUp, this.closed]);
  }

  /** A layer's tensors as safetensors bytes. Unless the trainer is held, waits for its next step. */
  async tensors(layer: Params<"tensors">, signal: AbortSignal): Promise<Uint8Array> {
    return (await this.download("tensors", layer, signal)).data;
  }

  /** A request whose answer comes in binary frames. */
  async download<M extends "tensors" | "tensor" | "reproduction" | "state" | "stateBytes">(
    method: M,
    params: Params<M>,
    signal?: AbortSignal,
  ): Promise<{ result: Result<M>; data: Uint8Array }> {
    const chunks: Buffer[] = [];
    const result = await this.send(method, params, { chunks, signal });
    const { bytes } = result;
    const received = chunks.reduce((sum, chunk) => sum + chunk.length, 0);
    if (received !== bytes) {
      throw new Failure(
        "transfer-incomplete",
        `${this.host} sent ${received} bytes of tensors and announced ${bytes}. Try again.`,
      );
    }
    // Unlike `Buffer.concat`, this never shares its memory, so a worker may take it over.
    const data = new Uint8Array(bytes);
    chunks.reduce((offset, chunk) => offset + chunk.copy(data, offset), 0);
    return { result, data };
  }

  /** Requests still waiting fail with `cause`. */
  close(cause = failures.connectionLost(this.host)): void {
    if (this.closeCause) return;
    this.closeCause = cause;
    for (const request of this.pending.values()) request.reject(cause);
    // A closing handshake would wait on a trainer that may be frozen.
    this.socket.terminate();
  }

  private async send<M extends Method>(
    method: M,
    params: Params<M>,
    { chunks, signal }: { chunks?: Buffer[]; signal?: AbortSignal } = {},
  ): Promise<Result<M>> {
    signal?.throwIfAborted();
    if (this.closeCause) throw this.closeCause;
    const id = this.nextId++;
    const abort = () => this.pending.get(id)?.reject(signal?.reason);
    signal?.addEventListener("abort", abort);
    try {
      const result = await new Promise((resolve, reject) => {
        this.pending.set(id, { resolve, reject, chunks });
        this.socket.send(JSON.stringify({ jsonrpc: "2.0", id, method, params }));
      });
      const parsed = v.safeParse(METHODS[method].result, result);
      if (!parsed.success) throw failures.notAProbe(this.host);
      return parsed.output as Result<M>;
    } finally {
      this.pending.delete(id);
      signal?.removeEventListener("abort", abort);
    }
  }

  private receive(json: unknown): void {
    const parsed = v.safeParse(ProbeMessageSchema, json);
    if (!parsed.success) {
      // After `hello`, this is a notification from a later release.
      if (!this.process) this.close(failures.notAProbe(this.host));
      return;
    }
    const message = parsed.output;
    if ("method" in message) {
      if (message.method === "events") this.onEvents?.(message.params.events);
      else if (message.method === "progress") this.onProgress?.(message.params.done);
      else this.onBound?.(message.params.breakpoints);
    } else if ("result" in message) {
      this.pending.get(message.id)?.resolve(message.result);
    } else {
      const failure = failures.refusal(this.host, message.error.data?.code, message.error.message);
      // Without an id there is no telling which request would wait for ever.
      if (message.id === null) this.close(failure);
      else this.pending.get(message.id)?.reject(failure);
    }
  }

  private receiveChunk(frame: Buffer): void {
    if (frame.length < BINARY_HEADER_BYTES) return;
    this.pending.get(frame.readUInt32LE(0))?.chunks?.push(frame.subarray(BINARY_HEADER_BYTES));
  }
}
