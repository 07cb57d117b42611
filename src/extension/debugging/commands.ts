import * as vscode from "vscode";
import { DEBUG_TYPE } from "../../debug/configuration";
import { Failure } from "../../failure";
import type { RunSource } from "../../node/run/source";
import { runTitle } from "../../node/run/title";
import { registerCommands } from "../commands";
import type { RunCatalog } from "../runs/catalog";
import type { Focus } from "../runs/focus";
import type { TensorViews } from "../tensors/register";
import { act, exportReproduction, promote, setLossScale } from "./actions";
import { HeldRun, layerIn } from "./held-run";
import { breakOnLayer } from "./layer-breakpoints";
import type { DebugSessions } from "./sessions";
import { type VariableRow, VariableViews } from "./variable-views";
import { whatIf } from "./what-if";

interface Parts {
  extensionUri: vscode.Uri;
  catalog: RunCatalog;
  sessions: DebugSessions;
  focus: Focus;
  tensorViews: TensorViews;
}

export function registerDebugCommands(parts: Parts): vscode.Disposable[] {
  const { extensionUri, catalog, sessions, focus, tensorViews } = parts;
  const views = new VariableViews(extensionUri, catalog, tensorViews);
  const run = () => new HeldRun(sessions, focus);
  return registerCommands({
    breakOnLayer: (given?: unknown) =>
      breakOnLayer(
        Array.isArray(given) ? given.flatMap((it) => layerIn(it) ?? []) : layerIn(given),
      ),
    nextStep: () => run().request("nextStep", run().place),
    whatIf: (given?: unknown) => whatIf(run(), layerIn(given)),
    promoteLayer: (given?: unknown) => promote(run(), layerIn(given)),
    demoteLayers: () => act(run(), { action: "demote", layers: ["*"] }),
    skipUpdate: () => act(run(), { action: "skip" }),
    setLossScale: () => setLossScale(run()),
    saveCheckpoint: () => act(run(), { action: "save" }),
    exportReproduction: () => exportReproduction(run()),
    viewTensor: (row?: VariableRow) => views.view(run(), row),
    checkVariable: (row?: VariableRow) => views.check(run(), row),
    debugRecord: (row?: { run?: RunSource }) => debugRecord(row?.run ?? focus.shown?.run),
  });
}

async function debugRecord(run: RunSource | undefined): Promise<void> {
  if (!run || !("runDir" in run.attachTo)) {
    throw new Failure("no-record", "Show a run that has a folder, or use Open Run Folder, first.");
  }
  const name = `${runTitle(run)} (record)`;
  const configuration = { type: DEBUG_TYPE, request: "attach", name, record: true };
  await vscode.debug.startDebugging(undefined, { ...configuration, ...run.attachTo });
}
