import type * as vscode from "vscode";
import { Failure } from "../../failure";
import { hasLiveTensors } from "../../node/run/live-layers";
import type { Profile } from "../../protocol/profile";
import type { ProfileContent, ProfileRequest } from "../../run/pages";
import type { ProcessState } from "../../run/process";
import { leadingProfile } from "../../run/profile";
import type { DebugSessions } from "../debugging/sessions";
import type { Focus, Shown } from "../runs/focus";
import { keepInFloat32, openBeside } from "./keep";
import { LineShares } from "./line-shares";

/** What the run page's Profile tab shows, and what it asks for. */
export class ProfileTab implements vscode.Disposable {
  private readonly shares = new LineShares();
  private picked?: { process: ProcessState; seq: number };
  /** The trainer has been asked, and had sent this many events. */
  private asked?: { process: ProcessState; after: number; message?: string };

  constructor(
    private readonly focus: Focus,
    private readonly sessions: DebugSessions,
    private readonly onChange: () => void,
  ) {}

  content(shown: Shown): ProfileContent {
    const { process } = shown;
    const isLive = hasLiveTensors(shown);
    const profile = this.current(process);
    this.shares.show(profile);
    return {
      choices: process.profiles.map(({ seq, step }) => ({ seq, step })),
      profile,
      isLive,
      stoppedAt: isLive ? stoppedStep(process) : undefined,
      pending: this.pending(process, isLive),
    };
  }

  /** The page has been closed, or shows another tab. */
  hide(): void {
    this.shares.show(undefined);
  }

  /** Profiles the stopped step of a live run, or else its next one. */
  async profile(which: "stopped" | "next" = "stopped"): Promise<void> {
    const shown = this.shown();
    const { process } = shown;
    if (!hasLiveTensors(shown)) return;
    const stoppedAt = stoppedStep(process);
    const after = lastSeq(process);
    const isNow = which === "stopped" && stoppedAt !== undefined;
    const later = process.stop && "The next step is profiled when the run goes on.";
    this.asked = { process, after, message: isNow ? undefined : later };
    this.picked = undefined;
    this.onChange();
    try {
      await tell(shown, isNow ? "profileStop" : "profile");
    } catch (error) {
      this.asked = undefined;
      this.onChange();
      // An earlier probe lacks the method, and a stop may have ended meanwhile.
      if (!(isNow && error instanceof Failure)) throw error;
      await this.profile("next");
    }
  }

  async serve(request: ProfileRequest): Promise<void> {
    const shown = this.shown();
    switch (request.action) {
      case "stopped":
      case "next":
        return this.profile(request.action);
      case "cancel":
        await tell(shown, "cancelProfile");
        this.asked = { process: shown.process, after: lastSeq(shown.process), message: CANCELLED };
        break;
      case "show":
        this.picked = { process: shown.process, seq: request.seq };
        break;
      case "open":
        return openBeside(request);
      case "keep": {
        const profile = this.current(shown.process);
        const { focus, sessions } = this;
        const measure = () => this.profile("next");
        return profile && keepInFloat32(profile, request, { shown, focus, sessions, measure });
      }
    }
    this.onChange();
  }

  dispose(): void {
    this.shares.dispose();
  }

  private shown(): Shown {
    if (this.focus.shown) return this.focus.shown;
    throw new Failure(
      "no-run",
      "A precision profile needs a run. Start one with Ulpscope: Debug Training Script, or open a run's folder.",
    );
  }

  private current(process: ProcessState): Profile | undefined {
    const seq = this.picked?.process === process ? this.picked.seq : undefined;
    return process.profiles.find((it) => it.seq === seq) ?? leadingProfile(process.profiles);
  }

  private pending(process: ProcessState, isLive: boolean): ProfileContent["pending"] {
    const { asked } = this;
    if (isLive && asked?.process === process && lastSeq(process) <= asked.after) {
      return asked.message === CANCELLED ? undefined : { state: "waiting", message: asked.message };
    }
    const { profiling } = process;
    return isLive || profiling?.state === "failed" ? profiling : undefined;
  }
}

const CANCELLED = "cancelled";

function stoppedStep({ stop }: ProcessState): number | undefined {
  return stop && stop.reason !== "entry" ? stop.step : undefined;
}

/** Of the trainer's latest word on a profile that was asked for. */
function lastSeq({ profiles, profiling }: ProcessState): number {
  return Math.max(profiling?.seq ?? -1, profiles.findLast(({ asked }) => asked)?.seq ?? -1);
}

async function tell(
  { run, process }: Shown,
  method: "profile" | "profileStop" | "cancelProfile",
): Promise<void> {
  const client = await run.connect(process);
  try {
    await client.request(method, {});
  } finally {
    client.close();
  }
}
