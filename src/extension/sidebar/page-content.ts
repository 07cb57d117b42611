// What the Findings, Dashboard and Timeline pages are sent.
import { caveatsOfRun, statusOfRun, storyOfRun } from "../../node/run/source";
import { runProgress, runTitle } from "../../node/run/title";
import { dashboardOf } from "../../run/dashboard";
import { failureCard, findingCard } from "../../run/finding-card";
import { openFailures } from "../../run/incidents/incident";
import type { DashboardPage, FindingsPage, RunHeading, TimelinePage } from "../../run/pages";
import { gravestFirst, isRunning } from "../../run/run";
import type { TimelineView } from "../../run/timeline/model";
import { timelineOf } from "../../run/timeline/timeline";
import type { ShownVerdict } from "../debugging/verdicts";
import type { Focus, Shown } from "../runs/focus";

/** A job in a crash loop has hundreds, and the timeline lists them all. */
const MOST_FAILURES = 3;

export function dashboardPage(shown: Shown): DashboardPage {
  return { run: heading(shown), dashboard: dashboardOf(shown.process, shown.run.processes) };
}

export function findingsPage(shown: Shown, focus: Focus, verdict?: ShownVerdict): FindingsPage {
  const { processes } = shown.run;
  const { incidents } = storyOfRun(shown.run);
  return {
    run: heading(shown),
    verdict: verdict && {
      id: verdict.id,
      message: verdict.message,
      offers: verdict.offers.map((it) => it.label),
    },
    failures: openFailures(incidents).slice(-MOST_FAILURES).map(failureCard),
    incidents: incidents.length,
    // A note never pushes an error out of sight.
    cards: gravestFirst(processes).map((it) =>
      findingCard(it, focus.layersOf(it.process).named(it.finding) !== undefined),
    ),
    ...caveatsOfRun(shown.run),
  };
}

export function timelinePage(shown: Shown, view: TimelineView): TimelinePage {
  const { run } = shown;
  const timeline = timelineOf(storyOfRun(run), run.processes, view);
  return { run: { ...heading(shown), key: run.key }, timeline };
}

function heading({ run, process }: Shown): RunHeading {
  return {
    key: process.id,
    title: runTitle(run),
    progress: runProgress(run),
    running: isRunning(statusOfRun(run)),
  };
}
