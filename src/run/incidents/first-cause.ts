// Of all that went wrong in one attempt, what came first and what only followed.
import { counted } from "../../protocol/format";
import { describeLane } from "../describe";
import { formatDuration } from "../duration";
import type { ProcessState } from "../process";
import { type Attempt, groupBy, type RunClock } from "./attempts";
import { type Fate, type fateOf, isConsequence, openStallOf } from "./fate";
import { errorSince, type Incident, type IncidentKind, incidentFrom, type Onset } from "./incident";
import { compareLag, comparePositions, isInStep, type Standing, waitsFor } from "./laggard";

/** Deaths closer than this cannot be ordered by time: a pulse beats twice a second. */
const SAME_MOMENT_SECONDS = 1;
/** A launcher answers any failure with SIGTERM, so that is the cause only if it is well ahead. */
const SIGTERM_HANDICAP_SECONDS = 5;
/** A rank that is ended after standing still for this long has hung. */
export const HANG_SECONDS = 10;
/** Alone and between steps, it may have been doing anything. */
const LONE_HANG_SECONDS = 60;

interface Member extends Standing {
  fate?: Fate;
  /** On the run's clock: when it failed, or else when it was last heard. */
  time: number;
}

type Failed = Member & { fate: Fate };

/** The attempt's incident, up to its detection. Undefined if nothing in it has failed. */
export function failureOf(
  attempt: Attempt,
  clock: RunClock,
  fateOfMember: (process: ProcessState) => ReturnType<typeof fateOf>,
): Incident | undefined {
  const members = attempt.processes.map((process): Member => {
    const fate = fateOfMember(process);
    const time = clock.at(process, fate?.time ?? process.latestTime);
    const stall = openStallOf(process);
    const phase = fate?.phase ?? process.pulse?.phase ?? stall?.phase;
    return { process, step: process.nextStep, phase, stall, fate, time };
  });
  for (const member of members) {
    // Where standing still is normal, an abort is a timeout only if there was a rank to wait for.
    const { fate, stall } = member;
    if (fate?.kind !== "timeout" || !fate.signal || !stall?.excused) continue;
    if (members.some((it) => compareLag(it, member) < 0)) continue;
    member.fate = { ...fate, kind: "crash", text: `crashed with ${fate.signal}` };
  }
  const failed = members.filter((member): member is Failed => member.fate !== undefined);
  if (failed.length === 0) return undefined;

  const { onset, rank } = onsetOf(members, failed, clock);
  const incident = incidentFrom({ ...onset, step: stepOf(onset, members) });
  const others = failed.filter(({ process }) => process !== onset.process);
  const [noticed] = others.toSorted((a, b) => a.time - b.time);
  if (noticed) {
    const text = `${describeLane(noticed.process)} ${noticed.fate.text}`;
    const { file, line } = noticed.fate;
    const time = Math.max(noticed.time, onset.time);
    incident.stages.push({ stage: "detection", time, text, file, line });
  }
  return {
    ...incident,
    rank: rank ?? incident.rank,
    consequences: groupBy(others, ({ fate }) => fate.signal ?? fate.kind).map(describeAlike),
    finding: errorSince(attempt.processes, onset.step - 1),
  };
}

function onsetOf(
  members: Member[],
  failed: Failed[],
  clock: RunClock,
): { onset: Onset; rank?: number } {
  const first = firstOf(failed.filter(({ fate }) => !isConsequence(fate)));
  const timeout = firstOf(failed.filter(({ fate }) => fate.kind === "timeout"));
  // A frozen rank is silent from the start of the hang, and is killed only after the timeout.
  const explainsTimeout =
    first && timeout && first.fate.kind !== "killed" && handicapped(first) < timeout.time;
  if (timeout && !explainsTimeout) return { onset: hang(members, timeout, clock) };
  if (!first) return lostPeer(members, firstOf(failed) as Failed);
  if (hadHung(first, members)) return { onset: hang(members, first, clock) };

  const { process, step, phase, time, fate } = first;
  const cause = `${describeLane(process)} ${fate.text}`;
  const { file, line } = fate.file === undefined ? (first.stall ?? fate) : fate;
  return {
    onset: { kind: fate.kind as IncidentKind, process, step, phase, cause, time, file, line },
  };
}

/**
 * A rank that is heard through the store or a socket has no pulse file, and a kill cuts off its
 * latest steps. Ranks that share gradients cannot have finished a step without it.
 */
function stepOf({ kind, process, step }: Onset, members: Member[]): number {
  const isExact = ({ pulse, failure, end }: ProcessState) => Boolean(pulse ?? failure ?? end);
  const sharesGradients =
    process.layout?.sharded || process.verifications.some(({ against }) => against === "replicas");
  const witnesses = members.filter((it) => isExact(it.process));
  if (kind !== "killed" || isExact(process) || !sharesGradients || !witnesses[0]) return step;
  const reached = witnesses.reduce((least, it) => Math.min(least, it.step), Infinity);
  return Math.max(step, reached);
}

function handicapped({ fate, time }: Failed): number {
  return time + (fate.kind === "signal" ? SIGTERM_HANDICAP_SECONDS : 0);
}

function firstOf(failed: Failed[]): Failed | undefined {
  const earliest = failed.reduce((least, it) => Math.min(least, handicapped(it)), Infinity);
  const lastMoved = ({ process, time }: Failed) =>
    time - (process.pulse ? process.pulse.time - process.pulse.since : 0);
  const tied = failed.filter((it) => handicapped(it) <= earliest + SAME_MOMENT_SECONDS);
  if (tied.every((it) => diedAt(it) !== undefined)) {
    return tied.sort((a, b) => (diedAt(a) ?? 0) - (diedAt(b) ?? 0) || comparePositions(a, b))[0];
  }
  // The rank that fell first got no further, while the others ran on into their next collective.
  return tied.sort((a, b) => comparePositions(a, b) || lastMoved(a) - lastMoved(b))[0];
}

/** To the moment, for one that left a dump, unless a copy of the folder has changed the time. */
function diedAt({ process: { dump, latestTime, placement } }: Failed): number | undefined {
  const sinceLastHeard = (dump?.writtenAt ?? NaN) - latestTime - (placement?.clockOffset ?? 0);
  return Math.abs(sinceLastHeard) < SIGTERM_HANDICAP_SECONDS ? dump?.writtenAt : undefined;
}

/** Whether whoever ended this rank did so because the job stood still. */
function hadHung(ended: Failed, members: Member[]): boolean {
  const { fate, stall } = ended;
  if (!stall || !["signal", "killed"].includes(fate.kind)) return false;
  const laggard = laggardOf(members);
  if (!laggard.stall || laggard.stall.excused) return false;
  const isHeldUp = isInStep(laggard.phase) || members.some((it) => waitsFor(it, laggard));
  return stall.seconds >= (isHeldUp ? HANG_SECONDS : LONE_HANG_SECONDS);
}

function laggardOf(members: Member[]): Member {
  const gaveUp = ({ fate }: Member) =>
    fate?.kind === "timeout" ? 2 : Number(fate?.kind === "peer");
  return members.toSorted((a, b) => gaveUp(a) - gaveUp(b) || compareLag(a, b))[0] as Member;
}

function hang(members: Member[], ended: Failed, clock: RunClock): Onset {
  const laggard = laggardOf(members);
  const { process, fate } = laggard;
  // One that woke up, only to find its peers gone, has since moved on.
  const woke = process.stalls.at(-1);
  const stall =
    laggard.stall ?? (woke && clock.at(process, woke.time) > ended.time ? woke : undefined);
  const lastMoved =
    process.pulse?.since ?? process.metrics.table.times.at(-1) ?? process.latestTime;
  const since = clock.at(process, stall ? stall.time - stall.seconds : lastMoved);
  const time = Math.min(since, ended.time);

  const until = `${ended === laggard ? "it" : describeLane(ended.process)} ${
    ended.fate.kind === "timeout" ? "timed out" : ended.fate.text
  }`;
  const { file, line } = stall?.file === undefined ? (fate ?? {}) : stall;
  return {
    kind: "hang",
    process,
    step: stall?.step ?? laggard.step,
    phase: stall?.phase ?? laggard.phase,
    cause: `${describeLane(process)} hung for ${formatDuration(ended.time - time)}, until ${until}`,
    time,
    file,
    line,
  };
}

/** Ranks have lost a peer, and none has said that it failed. */
function lostPeer(members: Member[], witness: Failed): { onset: Onset; rank?: number } {
  const [quietest] = members.filter(({ fate }) => !fate).sort((a, b) => a.time - b.time);
  const present = new Set(members.map(({ process }) => process.rank));
  const worldSize = witness.process.worldSize;
  let missing = 0;
  while (present.has(missing)) missing++;

  if (quietest && (missing >= worldSize || quietest.time <= witness.time + SAME_MOMENT_SECONDS)) {
    const { process, step, phase } = quietest;
    const [kind, text] = process.end
      ? (["exit", "exited while the other ranks were still training"] as const)
      : (["killed", "vanished without warning"] as const);
    const time = Math.min(quietest.time, witness.time);
    return {
      onset: { kind, process, step, phase, cause: `${describeLane(process)} ${text}`, time },
    };
  }
  const { process, step, time, fate } = witness;
  const isKnown = missing < worldSize && present.size === worldSize - 1;
  const cause = isKnown
    ? `rank ${missing}, which has no record here, was lost`
    : `${describeLane(process)} lost a peer, and ${fate.text}`;
  return {
    onset: { kind: "killed", process, step, cause, time },
    rank: isKnown ? missing : undefined,
  };
}

function describeAlike(alike: Failed[]): string {
  const [{ process, fate }] = alike as [Failed];
  const rest = alike.length > 1 ? `, and likewise ${counted(alike.length - 1, "other rank")}` : "";
  return `${describeLane(process)} ${fate.text}${rest}`;
}
