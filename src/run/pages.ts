// The messages between the extension and the sidebar's pages: Findings, Dashboard and Timeline.

import type { Coverage } from "./coverage";
import type { Dashboard } from "./dashboard";
import type { Link, Target, Timeline, TimelineView } from "./timeline/model";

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

export interface FailureCard {
  /** "exception · rank 1 · step 14 · forward". */
  title: string;
  cause: string;
  /** "train.py:19", and how to open it. */
  source?: Link;
}

export interface Caveats {
  /** Present if whole steps were not checked. */
  unwatched?: { heading: string; reasons: string[]; watched: Coverage["watched"] };
  /** What else was not watched, and what could not be read. */
  caveats: string[];
}

/** Each is null while there is no run to show. */
export type DashboardPage = { run: RunHeading; dashboard: Dashboard } | null;
export type TimelinePage = { run: RunHeading; timeline: Timeline } | null;
export type FindingsPage =
  | ({
      run: RunHeading;
      cards: FindingCard[];
      /** The latest What If, for as long as its stop lasts. */
      verdict?: { id: string; message: string; offers: string[] };
      /** The failures from which the run has not recovered. */
      failures: FailureCard[];
      incidents: number;
    } & Caveats)
  | null;

export type PageRequest =
  | { type: "ready" }
  | { type: "launch" | "openRunFolder" | "openTimeline" | "exportReport" | "exportTrace" }
  | { type: "openSource"; finding: FindingRef }
  | { type: "checkLayer"; finding: FindingRef }
  | { type: "takeOffer"; verdict: string; offer: number }
  | { type: "view"; view: TimelineView }
  | Target;
