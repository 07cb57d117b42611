// Every step and audit that a record holds. A process otherwise keeps only enough to draw.
import type { EventOf, RunEvent } from "../../protocol/events";
import { firstFrom } from "../step-table";

/** For a figure that was not measured, since NaN is one that was. */
export const ABSENT = -Number.MAX_VALUE;

export const FIGURES = ["loss", "gradNorm", "unclippedGradNorm", "lossScale"] as const;
export type Figure = (typeof FIGURES)[number];

/** One optimizer's steps in ascending order. Columns, since arrays of numbers are stored unboxed. */
export type Steps = Record<Figure | "step" | "learningRate", number[]>;

type Measures = () => RunEvent | string;

export class FullRecord {
  /** By optimizer. */
  readonly optimizers = new Map<number, Steps>();
  /** By step and then by model. Each is parsed only if it is compared. */
  readonly audits = new Map<number, Map<string, Measures>>();
  readonly settings: EventOf<"settings">[] = [];
  /** Some of a sharded model's gradients were not clipped, and `unclippedGradNorm` lacks them. */
  isPartlyClipped = false;

  /** The steps that led to the last attempt's latest. The attempts come oldest first. */
  static joined(attempts: readonly FullRecord[]): FullRecord {
    if (attempts.length === 1) return attempts[0] as FullRecord;
    const joined = new FullRecord();
    for (const attempt of attempts) {
      joined.undoFrom(attempt.optimizers.get(0)?.step[0] ?? Infinity);
      for (const [optimizer, steps] of attempt.optimizers) {
        const own = joined.stepsOf(optimizer);
        for (const name of namesOf(own)) own[name] = own[name].concat(steps[name]);
      }
      for (const [step, audit] of attempt.audits) joined.audits.set(step, audit);
      joined.settings.push(...attempt.settings);
      joined.isPartlyClipped ||= attempt.isPartlyClipped;
    }
    return joined;
  }

  /** A copy whose steps are numbered `by` later. */
  shifted(by: number): FullRecord {
    const copy = new FullRecord();
    copy.isPartlyClipped = this.isPartlyClipped;
    for (const [optimizer, steps] of this.optimizers) {
      copy.optimizers.set(optimizer, { ...steps, step: steps.step.map((it) => it + by) });
    }
    for (const [step, audit] of this.audits) copy.audits.set(step + by, audit);
    for (const { step, since, ...event } of this.settings) {
      copy.settings.push({ ...event, step: step + by, since: since && since + by });
    }
    return copy;
  }

  /** How many steps it holds. */
  get length(): number {
    return this.optimizers.get(0)?.step.length ?? 0;
  }

  /**
   * Adds a step, whose figures the caller appends. One that is made again, as after a rollback,
   * replaces itself and those after it.
   */
  open(optimizer: number, step: number): Steps {
    const steps = this.stepsOf(optimizer);
    if (step <= (steps.step[steps.step.length - 1] ?? -1)) {
      if (optimizer === 0) this.undoFrom(step, step);
      else truncate(steps, step);
    }
    steps.step.push(step);
    return steps;
  }

  add(event: EventOf<"step">): void {
    const steps = this.open(event.optimizer, event.step);
    steps.loss.push(event.loss ?? ABSENT);
    steps.gradNorm.push(event.gradNorm ?? ABSENT);
    steps.unclippedGradNorm.push(event.unclippedGradNorm ?? ABSENT);
    steps.lossScale.push(event.lossScale ?? ABSENT);
    steps.learningRate.push(event.learningRate ?? ABSENT);
    this.isPartlyClipped ||= event.leftOutGradNorm !== undefined;
  }

  /** For a step that is told late. */
  addEarlier(event: EventOf<"step">): void {
    const steps = this.stepsOf(event.optimizer);
    const row = firstFrom(steps.step, event.step);
    if (steps.step[row] === event.step) return;
    for (const name of namesOf(steps)) steps[name].splice(row, 0, event[name] ?? ABSENT);
  }

  addAudit(step: number, model: string, measures: Measures): void {
    this.audits.set(step, (this.audits.get(step) ?? new Map()).set(model, measures));
  }

  /** In the order in which the models were found. */
  auditAt(step: number): EventOf<"layers">[] {
    return [...(this.audits.get(step)?.values() ?? [])].flatMap((parse) => {
      const event = parse();
      return typeof event !== "string" && event.type === "layers" ? event : [];
    });
  }

  private stepsOf(optimizer: number): Steps {
    let steps = this.optimizers.get(optimizer);
    if (!steps) {
      steps = {
        step: [],
        loss: [],
        gradNorm: [],
        unclippedGradNorm: [],
        lossScale: [],
        learningRate: [],
      };
      this.optimizers.set(optimizer, steps);
    }
    return steps;
  }

  /** Within one process, a setting that an undone step changed stays changed, from `keptAt` on. */
  private undoFrom(first: number, keptAt?: number): void {
    for (const steps of this.optimizers.values()) truncate(steps, first);
    for (const step of this.audits.keys()) if (step >= first) this.audits.delete(step);
    const undone = this.settings.splice(this.settings.findLastIndex((it) => it.step < first) + 1);
    if (keptAt === undefined) return;
    for (const event of undone) this.settings.push({ ...event, step: keptAt, since: undefined });
  }
}

function namesOf(steps: Steps): (keyof Steps)[] {
  return Object.keys(steps) as (keyof Steps)[];
}

function truncate(steps: Steps, first: number): void {
  const length = firstFrom(steps.step, first);
  for (const column of Object.values(steps)) column.length = length;
}
