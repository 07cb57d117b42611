// The messages between the extension and the sidebar's pages: Findings, Dashboard and Timeline.
import type { Dashboard } from "./dashboard";
import type { Target, Timeline, TimelineView } from "./timeline/model";

export interface RunHeading {
  /** Changes when the page turns to another run. */
  key: string;
  title: string;
  progress: string;
  running: boolean;
}

/** Names a finding within the run that is shown. */
export interface FindingRef {
  process: string;
  id: number;
}

export interface FindingCard {
  ref: FindingRef;
  severity: "error" | "warning" | "info";
  /** "overflow in blocks.0.down". */
  title: string;
  origin: string;
  message: string;
  fix: string;
  /** What followed from it, and how often it came back. */
  notes: string[];
  /** "train.py:19". */
  source?: string;
  /** Whether it names a layer, or a parameter of one. */
  hasLayer: boolean;
}

/** Each is null while there is no run to show. */
export type DashboardPage = { run: RunHeading; dashboard: Dashboard } | null;
export type TimelinePage = { run: RunHeading; timeline: Timeline } | null;
export type FindingsPage = {
  run: RunHeading;
  cards: FindingCard[];
  /** The exception that ended a run of one rank. With several, only the timeline knows the cause. */
  error?: string;
  incidents: number;
  /** What was not watched, and what could not be read. */
  caveats: string[];
} | null;

export type PageRequest =
  | { type: "ready" }
  | { type: "launch" | "openRunFolder" | "openTimeline" | "exportReport" | "exportTrace" }
  | { type: "openSource"; finding: FindingRef }
  | { type: "checkLayer"; finding: FindingRef }
  | { type: "view"; view: TimelineView }
  | Target;
