import { hostname } from "node:os";
import { asFailure } from "../../failure";
import type { ProcessState } from "../../run/process";
import { connectToEndpoint, readEndpoint } from "./endpoints";
import { pidExists } from "./pid";

/** How long a process that we cannot ask may write nothing and still count as alive. */
const SILENCE_MS = 120_000;
/** How long a quiet process on this machine is left alone before we try its socket. */
const KNOCK_INTERVAL_MS = 10_000;
const KNOCK_TIMEOUT_MS = 1000;

export type Life = "alive" | "dead" | "unknown";

/** Tells whether a process that has written no `end` event is still there. */
export class Liveness {
  /** When the record last grew, by our clock. Unset until we have seen it grow. */
  private heardAt?: number;
  private knock?: { at: number; life: Life };

  heard(): void {
    this.heardAt = Date.now();
    this.knock = undefined;
  }

  async check(process: ProcessState, endpointFile: string): Promise<Life> {
    const { start, latestTime, placement } = process;
    const wroteAt = (latestTime + (placement?.clockOffset ?? 0)) * 1000;
    const quietMs = Date.now() - (this.heardAt ?? wroteAt);
    const byRecord = Math.abs(quietMs) < SILENCE_MS ? "alive" : "unknown";
    if (start?.host !== hostname()) return byRecord;

    // A pid may have been reused, or be a zombie's, or belong to a container with our host name.
    // So the socket has the last word.
    const hasPid = pidExists(start.pid);
    if (hasPid && this.heardAt !== undefined && quietMs < KNOCK_INTERVAL_MS) return "alive";
    if (!this.knock || isStale(this.knock, hasPid)) {
      this.knock = { at: Date.now(), life: await knock(endpointFile) };
    }
    if (this.knock.life !== "unknown") return this.knock.life;
    return hasPid ? byRecord : "dead";
  }
}

function isStale({ at, life }: { at: number; life: Life }, hasPid: boolean): boolean {
  if (life === "dead") return false;
  return (life === "alive" && !hasPid) || Date.now() - at > KNOCK_INTERVAL_MS;
}

async function knock(endpointFile: string): Promise<Life> {
  try {
    (await connectToEndpoint(await readEndpoint(endpointFile), KNOCK_TIMEOUT_MS)).close();
    return "alive";
  } catch (error) {
    const { code } = asFailure(error);
    // Either the port is closed, or something else has it now.
    if (["unreachable", "wrong-token", "not-a-probe"].includes(code)) return "dead";
    return code.startsWith("protocol-") ? "alive" : "unknown";
  }
}
