// Which processes ran together, and what their clocks have to be moved by to agree.
import type { ProcessState } from "../process";
import { startTime } from "../run";

/** One start of a job, or of one of its torchft replicas. */
export interface Attempt {
  /** In rank order, and never empty. */
  processes: ProcessState[];
  replica?: string;
}

/** Less than this may be the order in which ranks happened to run. */
const LEAST_SKEW_SECONDS = 2.5;
const STEPS_COMPARED = 16;

/** Puts the times of every process on one axis. */
export class RunClock {
  private readonly skews = new Map<ProcessState, number>();

  /** Unix seconds on the run's clock, from those on the process's own. */
  at(process: ProcessState, time: number): number {
    return time + (process.placement?.clockOffset ?? 0) + (this.skews.get(process) ?? 0);
  }

  own(process: ProcessState, time: number): number {
    return time - this.at(process, 0);
  }

  startOf(process: ProcessState): number {
    return this.at(process, startTime(process));
  }

  lastHeard(process: ProcessState): number {
    return this.at(process, process.latestTime);
  }

  move(process: ProcessState, seconds: number): void {
    if (seconds !== 0) this.skews.set(process, (this.skews.get(process) ?? 0) + seconds);
  }

  /** By the first steps that both took, which an exchange of gradients makes simultaneous. */
  skewBySteps(reference: ProcessState, process: ProcessState): number | undefined {
    // Actors with no process group train when they are told to, and one host has one clock.
    const isInGroup = process.layout !== undefined || process.placement?.restarts !== undefined;
    if (!isInGroup && process.start?.host === reference.start?.host) return 0;
    const [ours, theirs] = [reference, process].map(({ metrics: { table } }) =>
      table.steps.slice(0, STEPS_COMPARED).map((step, row) => [step, table.times[row]]),
    ) as [[number, number][], [number, number][]];
    return this.skew(reference, new Map(ours), process, theirs);
  }

  skewByQuorums(reference: ProcessState, process: ProcessState): number | undefined {
    const [ours = [], theirs = []] = [reference, process].map(({ quorums }) =>
      quorums.map((it): [string, number] => [`${it.quorum} ${it.step} ${it.members}`, it.time]),
    );
    return this.skew(reference, new Map(ours), process, theirs);
  }

  private skew<Key>(
    reference: ProcessState,
    landmarks: Map<Key, number>,
    process: ProcessState,
    seen: [Key, number][],
  ): number | undefined {
    const gaps = seen
      .filter(([key]) => landmarks.has(key))
      .map(
        ([key, time]) => this.at(reference, landmarks.get(key) as number) - this.at(process, time),
      )
      .sort((a, b) => a - b);
    const median = gaps[gaps.length >> 1];
    return median !== undefined && Math.abs(median) < LEAST_SKEW_SECONDS ? 0 : median;
  }
}

/** The attempts of each replica, oldest first. A job without torchft is one replica. */
export function attemptsOf(processes: readonly ProcessState[]): {
  replicas: Attempt[][];
  clock: RunClock;
} {
  const clock = new RunClock();
  alignByBoot(processes, clock);
  const oldestFirst = processes.toSorted((a, b) => clock.startOf(a) - clock.startOf(b));
  const replicas = groupBy(oldestFirst, ({ replica }) => replica).map((ofReplica) => {
    const lanes = groupBy(ofReplica, ({ rank }) => rank);
    const attempts = splitIntoAttempts(lanes, clock).map((members) => ({
      processes: members.sort((a, b) => a.rank - b.rank),
      replica: members[0]?.replica,
    }));
    alignRanks(attempts, clock);
    return attempts;
  });
  alignReplicas(replicas, clock);
  return { replicas, clock };
}

export function groupBy<Item>(items: readonly Item[], keyOf: (item: Item) => unknown): Item[][] {
  const groups = new Map<unknown, Item[]>();
  for (const item of items) {
    const group = groups.get(keyOf(item));
    if (group) group.push(item);
    else groups.set(keyOf(item), [item]);
  }
  return [...groups.values()];
}

function splitIntoAttempts(lanes: ProcessState[][], clock: RunClock): ProcessState[][] {
  const [longest = []] = lanes.toSorted((a, b) => b.length - a.length);
  // As a rule every rank starts equally often, and then no two hosts' clocks need to be compared.
  if (lanes.every(({ length }) => length === longest.length)) {
    return longest.map((_, index) => lanes.map((lane) => lane[index] as ProcessState));
  }
  const skews = lanes.map(([first]) => {
    const [reference] = longest;
    const ranTogether = first?.placement?.restarts === reference?.placement?.restarts;
    const isAlike = ranTogether && first?.worldSize === reference?.worldSize;
    return (isAlike && first && reference && clock.skewBySteps(reference, first)) || 0;
  });
  const starts = lanes
    .flatMap((lane, index) =>
      lane.map((process) => ({ process, time: clock.startOf(process) + (skews[index] ?? 0) })),
    )
    .sort((a, b) => a.time - b.time);

  const attempts: Map<number, ProcessState>[] = [];
  for (const { process } of starts) {
    const open = attempts.at(-1);
    const [peer] = open?.values() ?? [];
    const fits = !open?.has(process.rank) && peer?.worldSize === process.worldSize;
    if (open && fits) open.set(process.rank, process);
    else attempts.push(new Map([[process.rank, process]]));
  }
  return attempts.map((attempt) => [...attempt.values()]);
}

/** A wall clock that is set between two starts on one host would move the restart, or put it first. */
function alignByBoot(processes: readonly ProcessState[], clock: RunClock): void {
  const booted = processes.flatMap((process) => {
    const { id, time } = process.start?.boot ?? {};
    return time === undefined ? [] : { process, id, time, uptime: startTime(process) - time };
  });
  booted.sort((a, b) => a.uptime - b.uptime);
  for (const [first, ...later] of groupBy(booted, ({ id }) => id)) {
    const bootedAt = first ? clock.at(first.process, first.time) : 0;
    for (const { process, time } of later) clock.move(process, bootedAt - clock.at(process, time));
  }
}

function alignRanks(attempts: Attempt[], clock: RunClock): void {
  // A process that took no step has the skew that its rank last had on that host.
  const known = new Map<string, number>();
  for (const { processes } of attempts) {
    const keyOf = ({ rank, start }: ProcessState) => `${rank} ${start?.host}`;
    for (const process of processes) clock.move(process, known.get(keyOf(process)) ?? 0);
    const reference = processes.find(({ metrics }) => metrics.table.length > 0);
    for (const process of processes) {
      const skew = (reference && clock.skewBySteps(reference, process)) ?? 0;
      clock.move(process, skew);
      known.set(keyOf(process), (known.get(keyOf(process)) ?? 0) + skew);
    }
  }
}

function alignReplicas(replicas: Attempt[][], clock: RunClock): void {
  const aligned: ProcessState[] = [];
  for (const { processes } of replicas.flat()) {
    const member = processes.find(({ quorums }) => quorums.length > 0);
    if (!member) continue;
    const peer = aligned.find((it) => clock.skewByQuorums(it, member) !== undefined);
    const skew = (peer && clock.skewByQuorums(peer, member)) ?? 0;
    for (const process of processes) clock.move(process, skew);
    aligned.push(member);
  }
}
