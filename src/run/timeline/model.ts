// What the timeline draws. Times are seconds since the run's start.
import type { Profile } from "../../protocol/profile";
import type { Caveats, FindingCard, FindingRef, Overview } from "../pages";

export type Window = [from: number, to: number];

/** What a page asks to see. */
export interface TimelineView {
  /** The whole run, if absent. */
  window?: Window;
  /** How many healthy ranks to unfold. */
  unfolded?: number;
}

/** Where a click leads. */
export type Target =
  | { type: "openFinding"; finding: FindingRef }
  | { type: "openLine"; file: string; line?: number }
  | { type: "openCheckpoint"; path: string };

export type SpanKind =
  "startUp" | "training" | "redone" | "nonFinite" | "down" | "stalled" | "busy" | "held";

export interface Span {
  kind: SpanKind;
  from: number;
  to: number;
  text: string;
}

export type MarkKind =
  | "incident"
  | "finding"
  | "consequence"
  | "action"
  | "restore"
  | "save"
  | "signal"
  | "quorum"
  | "skipped";

export interface Mark {
  kind: MarkKind;
  time: number;
  text: string;
  target?: Target;
}

export interface Lane {
  label: string;
  /** Later ones are drawn over earlier ones. */
  spans: Span[];
  marks: Mark[];
}

/** Columns of equal length. A null value breaks the line. */
export interface Curve {
  metric: "loss" | "lossScale";
  title: string;
  times: number[];
  steps: number[];
  values: (number | null)[];
}

export interface IncidentCard {
  title: string;
  outcome: string;
  /** It has not recovered, or has gone on from a wrong state. */
  isGrave: boolean;
  window: Window;
  stages: { name: string; after?: string; text: string; link?: Link }[];
  notes: { text: string; link?: Link }[];
}

export interface Link {
  label: string;
  target: Target;
}

export interface Timeline {
  /** Unix seconds. */
  origin: number;
  duration: number;
  curves: Curve[];
  lanes: Lane[];
  /** How many ranks the last lane stands for, or 0. */
  folded: number;
  goodput?: string;
  incidents: IncidentCard[];
}

/** All that an exported report holds. */
export interface ReportPage extends Caveats {
  title: string;
  progress: string;
  /** As in the overview. */
  cause?: Overview["cause"];
  timeline: Timeline;
  findings: FindingCard[];
  profiles: Profile[];
}
