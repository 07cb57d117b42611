// The messages between the extension and a run's two pages: the overview and the run page.

import type { Profile, Profiling, SourceLine } from "../protocol/profile";
import type { Coverage } from "./coverage";
import type { Chart, Dashboard, Mark } from "./dashboard";
import type { Link, Target, Timeline, TimelineView } from "./timeline/model";

export interface RunHeading {
  /** Changes when the page turns to another run. */
  key: string;
  title: string;
  progress: string;
  /** Its folder's name, or its address, which tells it from other runs of the same script. */
  place: string;
  /** "rank 1 of 8": whose curves are shown. Absent for a single process. */
  rank?: string;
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
  /** Whether it names a layer that can be checked. */
  hasLayer: boolean;
}

export interface FailureCard {
  /** "exception · rank 1 · step 14 · forward". */
  title: string;
  cause: string;
  /** What to do about a failure of this kind. */
  advice: string;
  /** "train.py:19", and how to open it. */
  source?: Link;
}

export interface Caveats {
  /** Present if whole steps were not checked. */
  unwatched?: { heading: string; reasons: string[]; watched: Coverage["watched"] };
  /** What else was not watched, and what could not be read. */
  caveats: string[];
}

export interface Findings extends Caveats {
  cards: FindingCard[];
  /** The failures from which the run has not recovered. */
  failures: FailureCard[];
  /** "1 job failure · 2 slow ranks", recovered or not. Empty if there was no incident. */
  incidents: string;
  /** The one that the user came to see. */
  selected?: FindingRef;
}

export interface ProfileContent {
  /** Oldest first. */
  choices: Pick<Profile, "seq" | "step">[];
  profile?: Profile;
  isLive: boolean;
  stoppedAt?: number;
  /** Of a profile that was asked for and has not come. */
  pending?: Pick<Profiling, "state" | "done" | "message">;
}

export type ProfileRequest =
  | { action: "stopped" | "next" | "cancel" }
  | { action: "show"; seq: number }
  | ({ action: "open" | "keep" } & SourceLine);

/**
 * What each tab of the run page is sent. To add a tab, name it here. The compiler then asks for its
 * content in src/extension/pages/run-page.ts, and for its component in webview/run/main.tsx.
 */
export interface TabContents {
  curves: Dashboard;
  findings: Findings;
  timeline: Timeline;
  profile: ProfileContent;
}
export type Tab = keyof TabContents;

/** Only the tab in front is computed and sent. Null while there is no run to show. */
export type RunPage<Shown extends Tab = Tab> = {
  run: RunHeading;
  tab: Shown;
  content: TabContents[Shown];
} | null;

/** The commands that a page may run, without their `ulpscope.` prefix. */
export const PAGE_COMMANDS = [
  "launch",
  "runExample",
  "openRunFolder",
  "attachByAddress",
  "showRun",
  "installProbe",
  "openManual",
  "openTimeline",
  "exportReport",
  "exportTrace",
] as const;
/** Those that are told which run is meant. */
export const RUN_COMMANDS = [
  "attach",
  "pause",
  "continue",
  "detach",
  "debugRecord",
  "whatIf",
  "nextStep",
] as const;
export type PageCommand = (typeof PAGE_COMMANDS | typeof RUN_COMMANDS)[number];

export interface NextSteps {
  /** What the buttons are for, where their labels do not say. */
  hint?: string;
  /** The one to try first comes first. */
  actions: { label: string; command: PageCommand }[];
}

export interface CheckpointLine {
  /** The last clean one, or else the newest that has no error. */
  link?: Link;
  isClean: boolean;
  note: string;
}

export interface Overview extends Caveats {
  run: RunHeading;
  /** How many other runs the window knows of. */
  otherRuns: number;
  cause?: { finding: FindingCard } | { failure: FailureCard };
  /** What else went wrong, a line each. */
  others: { severity: FindingCard["severity"]; text: string; tab: Tab }[];
  /** The latest What If, for as long as its stop lasts. */
  verdict?: { id: string; message: string; offers: string[] };
  next: NextSteps;
  /** Absent until the saves have been looked for. */
  checkpoint?: CheckpointLine;
  loss?: { chart: Chart; marks: Mark[] };
}

/** With no run to show, it lists the records that could not be read. */
export type OverviewPage = Overview | { unreadable: string[] };

export type PageRequest =
  | { type: "ready" }
  | { type: "command"; command: PageCommand }
  | { type: "openTab"; tab: Tab }
  | { type: "openSource"; finding: FindingRef }
  | { type: "checkLayer"; finding: FindingRef }
  | { type: "takeOffer"; verdict: string; offer: number }
  | { type: "view"; view: TimelineView }
  | { type: "profile"; request: ProfileRequest }
  | Target;
