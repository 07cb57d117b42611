// What the user can do at a stop beyond the protocol's own requests: what-ifs, actions, exports.
import { resolve } from "node:path";
import { asFailure, Failure } from "../failure";
import { writeReproduction } from "../node/run/reproduction";
import type { WideDtype } from "../protocol/debug-wire";
import { counted } from "../protocol/format";
import type { Params, Result } from "../protocol/wire";
import { describeLane } from "../run/describe";
import { trainers } from "../run/run";
import type { Debuggee, Thread } from "./debuggee";
import type { Inspector } from "./inspector";
import type { Stop, StopFrame } from "./stop/stop";

/** What the user has selected. With neither, it is the top frame of the likeliest thread. */
export interface Place {
  threadId?: number;
  frameId?: number;
  /** The id of the stop that the user was looking at. */
  stop?: string;
}

export type Action = Params<"act">;
export type Verdict = Result<"whatIf"> & {
  /** Going on would write this step's NaN into the weights. */
  harmful: boolean;
};

const VERDICTS: Record<string, string> = {
  precision: "Precision",
  "data-or-maths": "Data or maths, not precision",
  "not-reproducible": "Not reproducible",
  undecided: "Undecided",
};

/** A verdict in a few words. One from a newer probe goes by its id. */
export function nameVerdict({ verdict }: Result<"whatIf">): string {
  return VERDICTS[verdict] ?? verdict;
}

export function describeVerdict(result: Result<"whatIf">): string {
  const cost = result.replays > 0 ? ` (${counted(result.replays, "replay")})` : "";
  return `${nameVerdict(result)}. ${result.message}${cost}`;
}

export class Controls {
  /** Where a relative folder starts. */
  cwd = process.cwd();

  constructor(
    private readonly debuggee: () => Debuggee,
    private readonly inspector: Inspector,
  ) {}

  find({ threadId, frameId }: Place): { thread: Thread; stop: Stop; frame: StopFrame } | undefined {
    const selected = frameId === undefined ? undefined : this.inspector.frame(frameId);
    const held = [...this.debuggee().threads.values()].filter(({ stop }) => stop);
    const thread =
      held.find((it) => it.stop === selected?.stop) ??
      held.find((it) => it.threadId === threadId) ??
      held.find(({ stop }) => !stop?.cause.isBystander) ??
      held[0];
    const stop = thread?.stop;
    const frame = stop === selected?.stop ? selected?.frame : stop?.frames()[0];
    return thread && stop && frame && { thread, stop, frame };
  }

  held(place: Place) {
    const threads = [...this.debuggee().threads.values()];
    if (place.stop !== undefined && !threads.some(({ stop }) => stop?.id === place.stop)) {
      const advice = "Ask again at the stop that you want it for.";
      throw new Failure(
        "stop-over",
        `That was for a stop that is over, so nothing was done. ${advice}`,
      );
    }
    const found = this.find(place);
    if (!found) throw new Failure("not-stopped", "The run is not stopped. Pause it first.");
    return found;
  }

  async whatIf(asked: Place & { layers?: string[]; dtype?: WideDtype }): Promise<Verdict> {
    const { layers, dtype = "float32" } = asked;
    const { stop } = this.held(asked);
    const result = await stop.client.request("whatIf", { layers, dtype });
    return { ...result, harmful: await stop.isHarmful() };
  }

  /** On every rank, or their weights would part ways. One rank is enough to save. */
  async act(action: Action, { stop }: Place = {}): Promise<string> {
    const chosen = this.held({ stop }).stop;
    const stops = action.action === "save" ? [chosen] : this.everyRank(chosen);
    const outcomes = await Promise.allSettled(
      stops.map(async (stop) => stop.client.request("act", action)),
    );
    const refused = outcomes.findIndex(({ status }) => status === "rejected");
    const [refusal, [done]] = [outcomes[refused], outcomes.filter((it) => "value" in it)];
    if (refusal?.status !== "rejected") return done?.value.message ?? "";
    const { code, message } = asFailure(refusal.reason);
    const where = stops[refused]?.process;
    const partly = `Done on some ranks, but not on ${where && describeLane(where)}: `;
    throw new Failure(code, done ? partly + message : message);
  }

  async exportReproduction(asked: Place & { folder?: string; withBatch?: boolean }) {
    const { stop, frame } = this.held(asked);
    const params = { at: frame.at, withBatch: asked.withBatch ?? false };
    const { data } = await stop.client.download("reproduction", params);
    const folder = asked.folder ?? `reproduction-step-${stop.event.step}`;
    return { script: await writeReproduction(resolve(this.cwd, folder), data) };
  }

  /** Runs to the next training step, and lands on the call where the user is now. */
  async nextStep(place: Place): Promise<void> {
    const { thread, stop } = this.held(place);
    await this.debuggee().step(thread.threadId, await stop.landingHere());
  }

  private everyRank(one: Stop): Stop[] {
    if (!one.isLive) return [one];
    const threads = [...this.debuggee().threads.values()];
    const ranks = trainers(threads.map(({ process }) => process));
    const stops = threads.flatMap(({ stop }) => (stop?.answers ? stop : []));
    const size = Math.max(one.process.start?.worldSize ?? 1, ranks.length);
    if (stops.length >= size && stops.every(({ event }) => event.step === one.event.step)) {
      return stops;
    }
    throw new Failure(
      "ranks-missing",
      `This would change ${stops.length} of ${size} ranks, and the replicas would then differ. Attach to all of them, and Step to Next Training Step, where all will stop.`,
    );
  }
}
