// A rank that is a little late on every step, found by the time that each spends in each phase.
import type { EventOf } from "../../protocol/events";
import type { ProcessState } from "../process";
import { type Attempt, groupBy, type RunClock } from "./attempts";
import type { Place } from "./incident";

/** A steady straggler is late by this much on the median step, and by this share of it. */
const LEAST_LAG_SECONDS = 0.1;
const LEAST_LAG_SHARE = 1 / 3;
/** Delays by one rank that are no more steps apart than this are one incident. */
export const STEPS_APART = 8;
/** In order from the exchange of gradients, at which the ranks are level. */
const PACED_PHASES = ["optimizer", "between", "forward"] as const;

export interface Delay extends Place {
  process: ProcessState;
  phase: string;
  step: number;
  lastStep: number;
  from: number;
  to: number;
  /** For which the others waited. */
  seconds: number;
  isOver: boolean;
  isLone?: boolean;
}

export function steadyDelays({ processes }: Attempt, clock: RunClock): Delay[] {
  if (processes.length < 2) return [];
  // The stages of a pipeline have different work to do.
  const workOf = ({ models }: ProcessState) =>
    [...models.values()].map(({ layers }) => `${layers.length} ${layers.at(-1)?.module}`).join();
  return groupBy(processes, workOf).flatMap((alike) => {
    const paces = alike.flatMap((process) => process.paces.map((pace) => ({ process, pace })));
    return groupBy(paces, ({ pace }) => pace.step * 2 ** 8 + pace.steps).flatMap((window) => {
      const late = latestOf(window);
      return late ? steadyDelay(late, alike[0] as ProcessState, clock) : [];
    });
  });
}

interface Paced {
  process: ProcessState;
  pace: EventOf<"pace">;
}

type Late = Paced & { phase: string; lag: number };

/** The first rank to fall behind, since the others wait for it in some later phase. */
function latestOf(window: Paced[]): Late | undefined {
  if (window.length < 2) return undefined;
  for (const [index, phase] of PACED_PHASES.entries()) {
    const phases = PACED_PHASES.slice(0, index + 1);
    const arrival = ({ pace }: Paced) => phases.reduce((sum, it) => sum + pace[it], 0);
    if (window.every((it) => arrival(it) < LEAST_LAG_SECONDS)) continue;
    const order = window.toSorted((a, b) => arrival(a) - arrival(b));
    const [usual, last] = [order[(order.length - 1) >> 1], order.at(-1)] as [Paced, Paced];
    const lag = arrival(last) - arrival(usual);
    const isLate = lag >= Math.max(LEAST_LAG_SECONDS, LEAST_LAG_SHARE * stepSeconds(last));
    const isWaitedFor = stepSeconds(last) - stepSeconds(usual) < lag / 2;
    if (isLate && isWaitedFor) return { ...last, phase, lag };
  }
  return undefined;
}

function stepSeconds({ pace }: Paced): number {
  return pace.optimizer + pace.between + pace.forward + pace.backward;
}

/** `timer` is the rank that records the most steps, which take as long on every rank. */
function steadyDelay(late: Late, timer: ProcessState, clock: RunClock): Delay {
  const { process, pace, phase, lag } = late;
  const { steps, times } = timer.metrics.table;
  const isSlow = (row: number) =>
    (times[row] as number) - (times[row - 1] as number) >=
    (stepSeconds(late) - lag / 2) * ((steps[row] as number) - (steps[row - 1] as number));
  // The medians tell that it was late on most of these steps. The steps' own times tell on which.
  let last = Math.max(
    0,
    steps.findLastIndex((step) => step <= pace.step),
  );
  while (last > 0 && !isSlow(last) && (steps[last - 1] as number) > pace.step - pace.steps) last--;
  let first = last;
  const floor = pace.step - pace.steps - STEPS_APART;
  while (first > 1 && isSlow(first - 1) && (steps[first - 1] as number) > floor) first--;
  while (
    last + 1 < steps.length &&
    isSlow(last + 1) &&
    (steps[last] as number) < pace.step + STEPS_APART
  )
    last++;

  // A step's event comes before its update, so a slow update shows in the next one.
  const shift = phase === "optimizer" ? 1 : 0;
  const [step, lastStep] = [first, last].map((row) => (steps[row] ?? pace.step) - shift) as [
    number,
    number,
  ];
  const [from, to] = [first - 1, last].map((row) => clock.at(timer, times[row] ?? pace.time)) as [
    number,
    number,
  ];
  const seconds = lag * (lastStep - step + 1);
  return { process, phase, step: Math.max(0, step), lastStep, from, to, seconds, isOver: true };
}
