// What the Findings and Dashboard pages are sent.
import { statusOfRun } from "../../node/run/source";
import { dashboardOf } from "../../run/dashboard";
import { describeFinding, describeOrigin, describeRepeats, fileName } from "../../run/describe";
import type { Layer } from "../../run/layers";
import type { DashboardPage, FindingCard, FindingsPage, RunHeading } from "../../run/pages";
import { gapsOf, gravestFirst, isRunning, type RunFinding } from "../../run/run";
import type { Focus, Shown } from "../runs/focus";
import { runProgress, runTitle } from "../runs/title";

export function dashboardPage(shown: Shown): DashboardPage {
  return { run: heading(shown), dashboard: dashboardOf(shown.process) };
}

export function findingsPage(shown: Shown, focus: Focus): FindingsPage {
  const { processes, problems } = shown.run;
  return {
    run: heading(shown),
    // A note never pushes an error out of sight.
    cards: gravestFirst(processes).map((it) =>
      card(it, focus.layersOf(it.process).named(it.finding)),
    ),
    caveats: [...gapsOf(processes), ...problems].map(({ message }) => message),
  };
}

function heading({ run, process }: Shown): RunHeading {
  return {
    key: process.id,
    title: runTitle(run),
    progress: runProgress(run),
    running: isRunning(statusOfRun(run)),
  };
}

function card({ finding, process }: RunFinding, layer: Layer | undefined): FindingCard {
  const { id, severity, message, fix, consequences, file, line } = finding;
  const repeats = describeRepeats(finding);
  return {
    ref: { process: process.id, id },
    severity,
    title: describeFinding(finding),
    origin: describeOrigin(finding, process),
    message,
    fix,
    notes: repeats ? [...consequences, repeats] : consequences,
    source: file && fileName(file) + (line === undefined ? "" : `:${line}`),
    hasLayer: layer !== undefined,
  };
}
