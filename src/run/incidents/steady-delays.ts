// A rank that is a little late on every step, found by the time that each spends in each phase.
import type { EventOf } from "../../protocol/events";
import type { ProcessState } from "../process";
import { type Attempt, groupBy, type RunClock } from "./attempts";
import type { Place } from "./incident";

/** A steady straggler is late by this much on the median step, and by this share of it. */
const LEAST_LAG_SECONDS = 0.1;
const LEAST_LAG_SHARE = 1 / 3;
/** A phase that is shorter than this tells nothing of a rank's speed. */
const NOISE_SECONDS = 0.001;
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
    const windows = groupBy(paces, ({ pace }) => pace.step * 2 ** 8 + pace.steps)
      .filter(({ length }) => length > 1)
      .sort(([a], [b]) => (a as Paced).pace.step - (b as Paced).pace.step);
    return spellsOf(windows).map((spell) => steadyDelay(spell, alike[0] as ProcessState, clock));
  });
}

interface Paced {
  process: ProcessState;
  pace: EventOf<"pace">;
}

type Late = Paced & { phase: string; lag: number };

/** Runs of windows in which one rank was late. Thinning keeps those at which a run begins or ends. */
function spellsOf(windows: Paced[][]): Late[][] {
  const spells: Late[][] = [];
  const open = new Map<ProcessState, Late[]>();
  for (const window of windows) {
    const late = latestOf(window) ?? latestInBackward(window);
    for (const { process } of open.size > 0 ? window : []) {
      if (process !== late?.process) open.delete(process);
    }
    if (!late) continue;
    const spell = open.get(late.process);
    if (spell && goesOn(spell.at(-1) as Late, late)) spell.push(late);
    else open.set(late.process, spells[spells.push([late]) - 1] as Late[]);
  }
  return spells;
}

/** Fast steps have no pace events, so the time between two tells whether any came between. */
function goesOn(before: Late, late: Late): boolean {
  const steps = late.pace.step - before.pace.step;
  const isSlow = late.pace.time - before.pace.time >= slowStepSeconds(late) * steps;
  return late.phase === before.phase && (steps <= STEPS_APART || isSlow);
}

/** The first rank to fall behind, since the others wait for it in some later phase. */
function latestOf(window: Paced[]): Late | undefined {
  for (const [index, phase] of PACED_PHASES.entries()) {
    const phases = PACED_PHASES.slice(0, index + 1);
    const arrival = ({ pace }: Paced) => phases.reduce((sum, it) => sum + pace[it], 0);
    if (window.every((it) => arrival(it) < LEAST_LAG_SECONDS)) continue;
    const [usual, last] = usualAndLast(window, arrival);
    const lag = arrival(last) - arrival(usual);
    if (isWaitedFor(last, usual, lag)) return { ...last, phase, lag };
  }
  return undefined;
}

/** Under DDP, each rank notes when it has its own gradients, and begins to wait for the others'. */
function latestInBackward(window: Paced[]): Late | undefined {
  if (window.some(({ pace }) => pace.exchange === undefined)) return undefined;
  const computing = ({ pace }: Paced) => pace.backward - (pace.exchange as number);
  const [usual, last] = usualAndLast(window, computing);
  // A rank that shares its core is as much slower in forward. That is the machine's load.
  const load = Math.max(
    1,
    (last.pace.forward + NOISE_SECONDS) / (usual.pace.forward + NOISE_SECONDS),
  );
  const unexplained = computing(last) - load * computing(usual);
  const waited = (usual.pace.exchange as number) - (last.pace.exchange as number);
  const lag = Math.min(computing(last) - computing(usual), waited);
  const isLate = isWaitedFor(last, usual, Math.min(lag, unexplained));
  return isLate ? { ...last, phase: "backward", lag } : undefined;
}

function usualAndLast(window: Paced[], secondsOf: (it: Paced) => number): [Paced, Paced] {
  const order = window.toSorted((a, b) => secondsOf(a) - secondsOf(b));
  return [order[(order.length - 1) >> 1], order.at(-1)] as [Paced, Paced];
}

function isWaitedFor(last: Paced, usual: Paced, lag: number): boolean {
  const isLate = lag >= Math.max(LEAST_LAG_SECONDS, LEAST_LAG_SHARE * stepSeconds(last));
  return isLate && stepSeconds(last) - stepSeconds(usual) < lag / 2;
}

function stepSeconds({ pace }: Paced): number {
  return pace.optimizer + pace.between + pace.forward + pace.backward;
}

/** Halfway between a step with the lag and one without. */
function slowStepSeconds(late: Late): number {
  return stepSeconds(late) - late.lag / 2;
}

/** `timer` is the rank that records the most steps, which take as long on every rank. */
function steadyDelay(spell: Late[], timer: ProcessState, clock: RunClock): Delay {
  const [opening, closing] = [spell[0], spell.at(-1)] as [Late, Late];
  const { process, phase } = opening;
  const { steps, times } = timer.metrics.table;
  const [[first], [, last]] = [slowRows(opening, timer), slowRows(closing, timer)];

  // A step's event comes before its update, so a slow update shows in the next one.
  const shift = phase === "optimizer" ? 1 : 0;
  const step = (steps[first] ?? opening.pace.step) - shift;
  const lastStep = (steps[last] ?? closing.pace.step) - shift;
  const from = clock.at(timer, times[first - 1] ?? opening.pace.time);
  const to = clock.at(timer, times[last] ?? closing.pace.time);
  const seconds = meanLag(spell) * (lastStep - step + 1);
  return { process, phase, step: Math.max(0, step), lastStep, from, to, seconds, isOver: true };
}

/** The medians tell that it was late on most steps of the window. Their own times tell on which. */
function slowRows(late: Late, timer: ProcessState): [first: number, last: number] {
  const { pace } = late;
  const { steps, times } = timer.metrics.table;
  const stepAt = (row: number) => steps[row] as number;
  const isSlow = (row: number) =>
    (times[row] as number) - (times[row - 1] as number) >=
    slowStepSeconds(late) * (stepAt(row) - stepAt(row - 1));
  let last = Math.max(
    0,
    steps.findLastIndex((step) => step <= pace.step),
  );
  while (last > 0 && !isSlow(last) && stepAt(last - 1) > pace.step - pace.steps) last--;
  let first = last;
  const [floor, ceiling] = [pace.step - pace.steps - STEPS_APART, pace.step + STEPS_APART];
  while (first > 1 && isSlow(first - 1) && stepAt(first - 1) > floor) first--;
  while (last + 1 < steps.length && isSlow(last + 1) && stepAt(last) < ceiling) last++;
  return [first, last];
}

/** Each window stands for the steps since the one before it. */
function meanLag(spell: Late[]): number {
  let [seconds, steps] = [0, 0];
  spell.forEach(({ pace, lag }, index) => {
    const count = pace.step - (spell[index - 1]?.pace.step ?? pace.step - pace.steps);
    seconds += lag * count;
    steps += count;
  });
  return seconds / steps;
}
