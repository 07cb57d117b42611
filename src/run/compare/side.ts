// One of the two runs of a comparison.
import { Failure } from "../../failure";
import type { ProcessState } from "../process";
import { attemptsUpTo } from "../restarts";
import { currentRanks } from "../run";
import { FullRecord } from "./full-record";

/** One rank, across its restarts. */
export interface Lane {
  /** Oldest first. */
  attempts: ProcessState[];
  latest: ProcessState;
  record: FullRecord;
  /** The step that its first was found to be, where it did not know that itself. */
  linedUpAt?: number;
}

export interface Side {
  title: string;
  /** By rank and replica, lowest first. */
  lanes: Map<string, Lane>;
  /** What could not be read. */
  problems: string[];
}

/** The processes must have been read with their full records. */
export function sideOf(
  title: string,
  processes: readonly ProcessState[],
  problems: string[] = [],
): Side {
  const attempts = currentRanks(processes).map((it) => attemptsUpTo(it, processes));
  return { title, lanes: lanesOf(attempts), problems };
}

/** A run before its last restart and after it. They share the steps that were made again. */
export function aroundRestart({ title, lanes, problems }: Side): [Side, Side] {
  const restarted = [...lanes.values()].map(({ attempts }) => attempts).filter((it) => it[1]);
  if (restarted.length === 0) {
    throw new Failure("no-restart", `${title} was never restarted. Give a second run to compare.`);
  }
  const before = lanesOf(restarted.map((it) => it.slice(0, -1)));
  const after = lanesOf(restarted.map((it) => it.slice(-1)));
  return [
    { title: `${title}, before its last restart`, lanes: before, problems },
    { title: `${title}, after it`, lanes: after, problems: [] },
  ];
}

function lanesOf(ranks: ProcessState[][]): Map<string, Lane> {
  return new Map(
    ranks.map((attempts) => {
      const latest = attempts.at(-1) as ProcessState;
      const record = FullRecord.joined(attempts.flatMap(({ full }) => full ?? []));
      return [latest.lane, { attempts, latest, record }];
    }),
  );
}
