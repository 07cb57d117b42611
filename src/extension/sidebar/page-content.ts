// What the Findings, Dashboard and Timeline pages are sent.
import { statusOfRun, storyOfRun } from "../../node/run/source";
import { runProgress, runTitle } from "../../node/run/title";
import { dashboardOf } from "../../run/dashboard";
import { findingCard } from "../../run/finding-card";
import type { DashboardPage, FindingsPage, RunHeading, TimelinePage } from "../../run/pages";
import { currentRanks, gapsOf, gravestFirst, isRunning } from "../../run/run";
import type { TimelineView } from "../../run/timeline/model";
import { timelineOf } from "../../run/timeline/timeline";
import type { Focus, Shown } from "../runs/focus";

export function dashboardPage(shown: Shown): DashboardPage {
  return { run: heading(shown), dashboard: dashboardOf(shown.process, shown.run.processes) };
}

export function findingsPage(shown: Shown, focus: Focus): FindingsPage {
  const { processes, problems } = shown.run;
  return {
    run: heading(shown),
    error: currentRanks(processes).length === 1 ? shown.process.end?.error : undefined,
    incidents: storyOfRun(shown.run).incidents.length,
    // A note never pushes an error out of sight.
    cards: gravestFirst(processes).map((it) =>
      findingCard(it, focus.layersOf(it.process).named(it.finding) !== undefined),
    ),
    caveats: [...gapsOf(processes), ...problems].map(({ message }) => message),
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
