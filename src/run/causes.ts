// One cause is one finding, however many ranks it shows on.
import type { Finding } from "../protocol/finding";
import type { ProcessState } from "./process";
import { groupSpikes, isSpike, joinSpike } from "./spikes";

const NAMED_SPANS = 6;

export interface Sighting {
  finding: Finding;
  process: ProcessState;
}

/** `finding` and `process` are of the rank where it was first seen. */
export interface Cause extends Sighting {
  /** Every rank that has the fault itself, as opposed to receiving its values. */
  ranks: number[];
}

interface Group {
  first: Sighting;
  /** Replaces the first one's finding, where other ranks add to it. */
  joined?: Finding;
  /** By lane. A restart of a rank that meets the fault again is another finding. */
  own: Map<string, Sighting>;
  reached: ProcessState[];
  /** What ranks that were reached found themselves, where that could be a second cause. */
  doubts?: Map<string, ProcessState[]>;
}

/** Keeps the order of `sightings`. */
export function causesOf(sightings: readonly Sighting[]): Cause[] {
  const own = sightings.filter(({ finding }) => finding.fromRank === undefined);
  const groups = groupAlike(own.filter(({ finding }) => !isSpike(finding)));
  const errors = groups.filter(({ first }) => isNumericError(first.finding));

  // Where the ranks could not talk, those that only received a NaN found no origin for it.
  const placed = errors.filter(({ first }) => !isUnexplained(first.finding));
  const explained = new Set<Group>();
  for (const group of errors.filter(({ first }) => isUnexplained(first.finding))) {
    const origin = placed.find(({ first }) => first.finding.step === group.first.finding.step);
    if (!origin || origin.own.has(group.first.process.lane)) continue;
    origin.reached.push(...[...group.own.values()].map(({ process }) => process));
    explained.add(group);
  }

  const origins = errors.flatMap((group) =>
    [...group.own.values()].map((it) => ({ ...it, group })),
  );
  const orphans = sightings.filter((echo) => {
    if (echo.finding.fromRank === undefined) return false;
    const origin = originOf(echo, origins);
    origin?.reached.push(echo.process);
    const { ownMessage } = echo.finding;
    if (origin && ownMessage) {
      origin.doubts ??= new Map();
      origin.doubts.set(ownMessage, [...(origin.doubts.get(ownMessage) ?? []), echo.process]);
    }
    return !origin;
  });
  const order = new Map(sightings.map((sighting, index) => [sighting, index]));
  const spikes = groupSpikes(own.filter(({ finding }) => isSpike(finding))).map(spikeGroup);
  return [...groups.filter((group) => !explained.has(group)), ...groupAlike(orphans), ...spikes]
    .sort((a, b) => (order.get(a.first) ?? 0) - (order.get(b.first) ?? 0))
    .map(summarize);
}

/** Ranks that did not find the same cause were only reached by the spike. */
function spikeGroup(sightings: Sighting[]): Group {
  const first = sightings[0] as Sighting;
  const alike = sightings.filter(({ finding }) => finding.cause === first.finding.cause);
  return {
    first,
    joined: joinSpike(sightings),
    own: new Map(alike.map((it) => [it.process.lane, it])),
    reached: sightings.map(({ process }) => process),
  };
}

function groupAlike(sightings: readonly Sighting[]): Group[] {
  const groups: Group[] = [];
  const byCause = new Map<string, Group[]>();
  for (const sighting of sightings) {
    const { kind, severity, phase, file, line, module } = sighting.finding;
    const cause = JSON.stringify([kind, severity, phase, file ?? module, line]);
    const alike = byCause.get(cause) ?? [];
    let group = alike.find(({ own }) => !own.has(sighting.process.lane));
    if (!group) {
      group = { first: sighting, own: new Map(), reached: [] };
      groups.push(group);
      byCause.set(cause, [...alike, group]);
    }
    group.own.set(sighting.process.lane, sighting);
    // By step and rank, since the ranks' clocks may be skewed.
    const stepsEarlier = stepOf(group.first) - stepOf(sighting);
    if ((stepsEarlier || group.first.process.rank - sighting.process.rank) > 0) {
      group.first = sighting;
    }
  }
  return groups;
}

function isNumericError({ severity, phase }: Finding): boolean {
  return severity === "error" && phase !== "checkpoint";
}

function isUnexplained({ kind, phase, module }: Finding): boolean {
  return kind === "non-finite" && phase === "backward" && !module;
}

/**
 * The cause whose values reached `echo`. A record that does not name it by id is matched by rank
 * and step. Undefined where that leaves a choice, as between replicas that failed on one step.
 */
function originOf(
  { finding: echo, process }: Sighting,
  candidates: (Sighting & { group: Group })[],
): Group | undefined {
  const { fromFinding, fromRank, step = 0 } = echo;
  const named = candidates.find(
    (it) => it.process.id === fromFinding?.process && it.finding.id === fromFinding.id,
  );
  if (named) return named.group;

  const earlier = candidates.filter(
    (it) => it.process !== process && it.process.rank === fromRank && stepOf(it) <= step,
  );
  const ongoing = earlier.filter(({ finding }) => (finding.lastStep ?? finding.step ?? 0) >= step);
  const likely = ongoing.length > 0 ? ongoing : earlier;
  const latestStep = likely.reduce((latest, it) => Math.max(latest, stepOf(it)), 0);
  const latest = likely.filter((it) => stepOf(it) === latestStep);
  // A restarted rank may fail on the same step again. The echo is of the attempt that it ran beside.
  const lag = (it: Sighting) =>
    Math.abs((it.process.start?.time ?? 0) - (process.start?.time ?? 0));
  const [nearest] = latest.toSorted((a, b) => lag(a) - lag(b));
  const hasRival = latest.some(
    (it) => it.group !== nearest?.group && it.process.lane !== nearest?.process.lane,
  );
  return hasRival ? undefined : nearest?.group;
}

function stepOf({ finding }: Sighting): number {
  return finding.step ?? 0;
}

function summarize({ first, joined, own, reached, doubts }: Group): Cause {
  const { process } = first;
  const finding = joined ?? first.finding;
  const processes = [...own.values()].map((sighting) => sighting.process);
  const ranks = [...new Set(processes.map(({ rank }) => rank))].sort((a, b) => a - b);
  const others = processes.filter((other) => other !== process);
  const victims = reached.filter(({ lane }) => !own.has(lane));
  const sentences = [
    ...(others.length > 0 ? [`The same happens on ${describeRanks(others)}.`] : []),
    ...(victims.length > 0 ? [`From there it spread to ${describeRanks(victims)}.`] : []),
    ...[...(doubts ?? [])].map(([message, where]) => `On ${describeRanks(where)}: ${message}`),
  ];
  if (sentences.length === 0) return { finding, process, ranks };
  const consequences = [...finding.consequences, ...sentences];
  return { finding: { ...finding, consequences }, process, ranks };
}

/** "rank 3", "ranks 0, 2 and 4 to 63", or "replicas a and b". */
export function describeRanks(processes: readonly ProcessState[]): string {
  const replicas = [...new Set(processes.flatMap(({ replica }) => replica ?? []))].sort();
  if (replicas.length > 0) return `replica${replicas.length > 1 ? "s" : ""} ${listed(replicas)}`;

  const ranks = [...new Set(processes.map(({ rank }) => rank))].sort((a, b) => a - b);
  const spans: number[][] = [];
  for (const rank of ranks) {
    const open = spans.at(-1);
    if (open?.at(-1) === rank - 1) open.push(rank);
    else spans.push([rank]);
  }
  const words = spans.flatMap((span) =>
    span.length > 2 ? `${span[0]} to ${span.at(-1)}` : span.map(String),
  );
  return `rank${ranks.length > 1 ? "s" : ""} ${listed(words)}`;
}

function listed(words: string[]): string {
  const shown = words.length > NAMED_SPANS ? [...words.slice(0, NAMED_SPANS), "others"] : words;
  return shown.length > 1 ? `${shown.slice(0, -1).join(", ")} and ${shown.at(-1)}` : shown.join("");
}
