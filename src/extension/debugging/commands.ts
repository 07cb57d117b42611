import * as vscode from "vscode";
import { DEBUG_TYPE } from "../../debug/configuration";
import { Failure } from "../../failure";
import type { RunSource } from "../../node/run/source";
import { runTitle } from "../../node/run/title";
import { registerCommands } from "../commands";
import type { RunArgument } from "../runs/actions";
import type { RunCatalog } from "../runs/catalog";
import type { Focus } from "../runs/focus";
import type { TensorViews } from "../tensors/register";
import { act, exportReproduction, promote, setLossScale } from "./actions";
import { HeldRun, layerIn } from "./held-run";
import { breakOnLayer } from "./layer-breakpoints";
import type { DebugSessions } from "./sessions";
import { type VariableRow, VariableViews } from "./variable-views";
import type { Verdicts } from "./verdicts";
import { whatIf } from "./what-if";

interface Parts {
  extensionUri: vscode.Uri;
  catalog: RunCatalog;
  sessions: DebugSessions;
  focus: Focus;
  tensorViews: TensorViews;
  verdicts: Verdicts;
}

export function registerDebugCommands(parts: Parts): vscode.Disposable[] {
  const { extensionUri, catalog, sessions, focus, tensorViews, verdicts } = parts;
  const views = new VariableViews(extensionUri, catalog, tensorViews);
  const atStop =
    <Given>(command: (run: HeldRun, given?: Given) => unknown) =>
    async (given?: Given) =>
      command(await HeldRun.now(sessions, focus, (given as RunArgument | undefined)?.run), given);
  return registerCommands({
    breakOnLayer: (given?: unknown) =>
      breakOnLayer(
        Array.isArray(given) ? given.flatMap((it) => layerIn(it) ?? []) : layerIn(given),
      ),
    nextStep: atStop((run) => run.request("nextStep", run.place)),
    whatIf: atStop((run, given) => whatIf(run, layerIn(given), verdicts)),
    promoteLayer: atStop((run, given) => promote(run, layerIn(given))),
    demoteLayers: atStop((run) => act(run, { action: "demote", layers: ["*"] })),
    skipUpdate: atStop((run) => act(run, { action: "skip" })),
    setLossScale: atStop(setLossScale),
    saveCheckpoint: atStop((run) => act(run, { action: "save" })),
    exportReproduction: atStop(exportReproduction),
    viewTensor: atStop<VariableRow>((run, row) => views.view(run, row)),
    checkVariable: atStop<VariableRow>((run, row) => views.check(run, row)),
    debugRecord: (row?: RunArgument) => debugRecord(row?.run ?? focus.shown?.run),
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
