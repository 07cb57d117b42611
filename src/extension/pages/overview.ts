// The Overview view, at the top of the sidebar.
import type * as vscode from "vscode";
import { caveatsOfRun, type RunSource, statusOfRun, storyOfRun } from "../../node/run/source";
import { dashboardOf } from "../../run/dashboard";
import { causeCard } from "../../run/finding-card";
import { nextSteps, troublesOf } from "../../run/overview";
import type { CheckpointLine, Overview, OverviewPage, PageRequest } from "../../run/pages";
import {
  currentRanks,
  findingsOf,
  isError,
  isFault,
  type RunFinding,
  savedCheckpoints,
} from "../../run/run";
import { isSpike } from "../../run/spikes";
import { savesOf } from "../checkpoints/saves";
import type { Shelf } from "../checkpoints/shelf";
import type { DebugSessions } from "../debugging/sessions";
import type { Verdicts } from "../debugging/verdicts";
import type { RunCatalog } from "../runs/catalog";
import type { Focus, Shown } from "../runs/focus";
import { follow } from "./follow";
import { headingOf } from "./heading";
import { lastCheckpoint } from "./last-checkpoint";

export interface OverviewParts {
  extensionUri: vscode.Uri;
  catalog: RunCatalog;
  sessions: DebugSessions;
  focus: Focus;
  verdicts: Verdicts;
  shelf: Shelf;
}

export function overviewView(
  parts: OverviewParts,
  onRequest: (request: PageRequest) => unknown,
): vscode.WebviewViewProvider {
  const { extensionUri, catalog, focus, verdicts, shelf } = parts;
  const content = (): OverviewPage => {
    if (focus.shown) return overviewOf(focus.shown, parts);
    return { unreadable: catalog.runs.flatMap(({ problems }) => problems[0]?.message ?? []) };
  };
  return {
    resolveWebviewView(view) {
      const changes = [focus.onDidChange, verdicts.onDidChange, shelf.onDidChange];
      follow(view, { name: "overview", extensionUri, changes, content, onRequest });
      shelf.setVisible(view, view.visible);
      view.onDidChangeVisibility(() => shelf.setVisible(view, view.visible));
      view.onDidDispose(() => shelf.setVisible(view, false));
    },
  };
}

function overviewOf(shown: Shown, parts: OverviewParts): Overview {
  const { run, process } = shown;
  const { catalog, sessions, focus, verdicts, shelf } = parts;
  const { cause, others } = troublesOf(run.processes, storyOfRun(run), (it) => run.statusOf(it));
  const session = sessions.of(run);
  const verdict = verdicts.current?.session === session ? verdicts.current : undefined;
  const reasons = currentRanks(run.processes).flatMap(({ stop }) => stop?.reason ?? []);
  const { charts, marks } = dashboardOf(process, run.processes);
  const chart = charts.find(({ metric }) => metric === "loss");
  return {
    run: headingOf(shown),
    otherRuns: catalog.runs.length - 1,
    cause: cause && causeCard(cause, (it) => focus.canCheckLayerOf(it)),
    others,
    verdict: verdict && {
      id: verdict.id,
      message: verdict.message,
      offers: verdict.offers.map(({ label }) => label),
    },
    next: nextSteps({
      status: statusOfRun(run),
      isAttached: session !== undefined,
      isAtFault: reasons.includes("fault"),
      cause: cause && ("stages" in cause ? "failure" : "finding"),
    }),
    checkpoint: checkpointOf(run, shelf),
    loss: chart && { chart, marks },
    ...caveatsOfRun(run),
  };
}

function checkpointOf(run: RunSource, shelf: Shelf): CheckpointLine | undefined {
  const series = shelf.series.find(({ id }) => id === run.key);
  if (!series && savesOf(run).length > 0) return undefined;
  const isHarm = (it: RunFinding) => isError(it) || (isFault(it) && isSpike(it.finding));
  const harm = findingsOf(run.processes).find(isHarm)?.finding;
  // A file need not state its step, but the record knows when it was saved.
  const savedAt = new Map(savedCheckpoints(run.processes).map(({ path, step }) => [path, step]));
  const saves = (series?.checkpoints ?? []).map(({ path, step, condition }) => ({
    path,
    condition,
    step: step ?? savedAt.get(path),
  }));
  const missing = series?.missing ?? 0;
  if (!harm || !isSpike(harm)) return lastCheckpoint(saves, missing, harm?.step);
  // The weights that show a spike have been harmed already, so the finding knows better.
  const named = saves.find(({ path }) => path === harm.checkpoint);
  return lastCheckpoint(saves, missing, harm.step, "spike", named?.step);
}
