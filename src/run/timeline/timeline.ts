// The timeline of a run. Its size grows with neither the steps nor the ranks.
import { counted } from "../../protocol/format";
import { describeLane, fileName } from "../describe";
import { formatDuration } from "../duration";
import { groupBy } from "../incidents/attempts";
import {
  describeConsequences,
  describeGoodput,
  describeIncident,
  describeOutcome,
  STAGE_NAMES,
} from "../incidents/describe";
import type { FindingLink, Incident, Stage } from "../incidents/incident";
import type { Story } from "../incidents/story";
import type { ProcessState } from "../process";
import { findingsOf, isFault } from "../run";
import { curvesOf } from "./curves";
import { laneOf, lanesOf } from "./lane";
import type { IncidentCard, Lane, Link, Mark, Span, Timeline, TimelineView, Window } from "./model";

/** A job with no more ranks than this folds none away. */
const SMALL_JOB = 8;
const MOST_TROUBLED_LANES = 32;
/** About one for every two pixels of a full-size page. Marks are wider. */
const BUCKETS = 800;
const BUCKETS_PER_MARK = 4;

export function timelineOf(
  story: Story,
  processes: readonly ProcessState[],
  view: TimelineView = {},
  buckets = BUCKETS,
): Timeline {
  const [origin, end] = extentOf(story, processes);
  const [from, to] = view.window ?? [0, end - origin];
  const window: Window = [origin + from, origin + to];
  const since = (time: number) => Number((time - origin).toFixed(3));

  const all = lanesOf(story);
  const drawn = curveLane(all);
  const { shown, folded } = fold(all, drawn, story, processes, view.unfolded ?? 0);
  const lanes = shown.map((lane) => laneOf(lane, story));
  if (folded[0]) {
    const { spans, marks } = laneOf(folded[0], story);
    const label = counted(folded.length, "other rank");
    lanes.push({ label, spans, marks: marks.filter(({ kind }) => kind === "restore") });
  }
  const whose = all.length > 1 && drawn[0] ? `, ${describeLane(drawn[0])}` : "";
  return {
    origin,
    duration: since(end),
    curves: curvesOf(drawn, story.clock, window, buckets).map((curve) => ({
      ...curve,
      title: curve.title + whose,
      times: curve.times.map(since),
    })),
    lanes: lanes.map((lane) => within(lane, window, buckets / BUCKETS_PER_MARK, since)),
    folded: folded.length,
    goodput: story.goodput && describeGoodput(story.goodput),
    incidents: story.incidents.map((incident) => cardOf(incident, since)),
  };
}

/** From the first start to the last word, on the run's clock. */
export function extentOf({ clock }: Story, processes: readonly ProcessState[]): Window {
  const start = processes.reduce((first, it) => Math.min(first, clock.startOf(it)), Infinity);
  return [start, processes.reduce((last, it) => Math.max(last, clock.lastHeard(it)), start + 0.01)];
}

/** The first of those that saw the most of the run. */
export function curveLane(lanes: ProcessState[][]): ProcessState[] {
  const rows = (lane: ProcessState[]) => lane.reduce((sum, it) => sum + it.metrics.table.length, 0);
  return lanes.reduce(
    (best, lane) => (rows(lane) > 1.1 * rows(best) ? lane : best),
    lanes[0] ?? [],
  );
}

function fold(
  lanes: ProcessState[][],
  drawn: ProcessState[],
  story: Story,
  processes: readonly ProcessState[],
  unfolded: number,
): { shown: ProcessState[][]; folded: ProcessState[][] } {
  if (lanes.length <= SMALL_JOB) return { shown: lanes, folded: [] };
  const troubled = new Set([
    ...story.incidents.map(({ process }) => process),
    ...findingsOf(processes)
      .filter(isFault)
      .map(({ process }) => process),
  ]);
  const isTroubled = (lane: ProcessState[]) => lane.some((process) => troubled.has(process));
  const urgent = lanes.filter((lane) => lane === drawn || isTroubled(lane));
  const inOrder = new Set([...urgent, ...lanes]);
  const count = Math.min(urgent.length, MOST_TROUBLED_LANES) + unfolded;
  const chosen = new Set([...inOrder].slice(0, count === lanes.length - 1 ? undefined : count));
  return {
    shown: lanes.filter((lane) => chosen.has(lane)),
    folded: lanes.filter((lane) => !chosen.has(lane)),
  };
}

/** Marks of a kind that would share a place become one. */
function within(
  lane: Lane,
  [from, to]: Window,
  places: number,
  since: (time: number) => number,
): Lane {
  const inside = lane.marks.filter(({ time }) => time >= from - 0.001 && time <= to + 0.001);
  const placeOf = ({ kind, time }: Mark) =>
    `${kind} ${Math.floor(((time - from) / (to - from)) * places)}`;
  const marks = groupBy(inside, placeOf).map((alike) => {
    const [mark] = alike as [Mark];
    const more =
      alike.length > 1 ? `\nand ${(alike.length - 1).toLocaleString("en-US")} more like it` : "";
    return { ...mark, time: since(mark.time), text: mark.text + more };
  });
  return {
    label: lane.label,
    spans: joinNonFinite(lane.spans, (to - from) / places / BUCKETS_PER_MARK)
      .filter((span) => span.to > Math.max(from, span.from) && span.from < to)
      .map((span) => ({ ...span, from: since(span.from), to: since(span.to) })),
    marks: marks.sort((a, b) => a.time - b.time),
  };
}

/** Stretches of NaN that are less than `gap` apart become one, since a run may have thousands. */
function joinNonFinite(spans: Span[], gap: number): Span[] {
  const joined: Span[] = [];
  for (const span of spans) {
    const last = joined.at(-1);
    const isNear = last && span.from >= last.from && span.from - last.to < gap;
    if (isNear && last.kind === "nonFinite" && span.kind === "nonFinite") {
      joined[joined.length - 1] = { ...last, to: span.to, text: "several steps with NaN or Inf" };
    } else joined.push(span);
  }
  return joined;
}

function cardOf(incident: Incident, since: (time: number) => number): IncidentCard {
  const { stages, verification, finding, recovered, time, losses } = incident;
  const times = [...stages.map((it) => it.time), ...losses.flatMap(({ from, to }) => [from, to])];
  const fault = finding?.process.findings.get(finding.id)?.finding;
  return {
    title: describeIncident(incident),
    outcome: describeOutcome(incident),
    isGrave: !recovered || verification?.outcome === "differs",
    window: [since(Math.min(...times)), since(Math.max(...times))],
    stages: stages.map((stage) => ({
      name: STAGE_NAMES[stage.stage],
      after: stage.stage === "cause" ? undefined : `+${formatDuration(stage.time - time)}`,
      text: stage.text,
      link: stageLink(stage),
    })),
    notes: [
      ...(fault ? [{ text: `Before it: ${fault.message}`, link: findingLink(finding) }] : []),
      ...describeConsequences(incident).map((text) => ({ text })),
      ...(verification
        ? [{ text: verification.message, link: findingLink(verification.finding) }]
        : []),
    ],
  };
}

function stageLink({ path, file, line }: Stage): Link | undefined {
  if (path !== undefined)
    return { label: "Open checkpoint", target: { type: "openCheckpoint", path } };
  if (file === undefined) return undefined;
  return { label: `${fileName(file)}:${line}`, target: { type: "openLine", file, line } };
}

function findingLink(link: FindingLink | undefined): Link | undefined {
  const finding = link && { process: link.process.id, id: link.id };
  return finding && { label: "Show finding", target: { type: "openFinding", finding } };
}
