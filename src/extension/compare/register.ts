// The Compare Runs command, which asks for the two runs.
import * as vscode from "vscode";
import { RunFolder } from "../../node/run/folder";
import { readSideOf } from "../../node/run/sides";
import type { RunSource } from "../../node/run/source";
import { runSummary, runTitle } from "../../node/run/title";
import { aroundRestart } from "../../run/compare/side";
import { attemptsUpTo } from "../../run/restarts";
import { currentRanks } from "../../run/run";
import { registerCommands } from "../commands";
import type { RunArgument } from "../runs/actions";
import { type RunCatalog, startedAt } from "../runs/catalog";
import { iconFreeText } from "../text";
import { ComparePanel } from "./panel";

export function registerCompare(extensionUri: vscode.Uri, catalog: RunCatalog) {
  const panel = new ComparePanel(extensionUri);
  const read = (run: RunSource) => readSideOf(placeOf(run), run);
  const commands = registerCommands({
    async compareRuns(row?: RunArgument) {
      const first = row?.run ?? (await pickRun(catalog.runs, "First run to compare"));
      if (!first) return;
      const others = catalog.runs.filter((run) => run !== first);
      const second = await pickRun(others, `Run to compare with ${placeOf(first)}`, first);
      if (!second) return;
      if (second === first) return panel.show(async () => aroundRestart(await read(first)));
      const [a, b] = startedAt(first) <= startedAt(second) ? [first, second] : [second, first];
      panel.show(async () => [await read(a), await read(b)]);
    },
  });
  return [panel, ...commands];
}

/** Most runs are called train.py, and differ only in their folder. */
function placeOf(run: RunSource): string {
  return vscode.workspace.asRelativePath(run.key);
}

/** `own` is offered too if it was restarted, to be compared with itself. */
async function pickRun(runs: RunSource[], placeHolder: string, own?: RunSource) {
  const items: (vscode.QuickPickItem & { run?: RunSource })[] = runs.map((run) => ({
    label: iconFreeText(runTitle(run)),
    description: runSummary(run),
    detail: iconFreeText(placeOf(run)),
    run,
  }));
  const [rank] = currentRanks(own?.processes ?? []);
  if (own && rank && attemptsUpTo(rank, own.processes).length > 1) {
    items.unshift({ label: "$(debug-restart) Itself, before its last restart", run: own });
  }
  items.push({ label: "$(folder) Another Folder…" });
  const item = await vscode.window.showQuickPick(items, { placeHolder, matchOnDetail: true });
  if (!item || item.run) return item?.run;
  const options = { title: placeHolder, canSelectFolders: true, canSelectFiles: false };
  const [folder] = (await vscode.window.showOpenDialog(options)) ?? [];
  return folder && RunFolder.read(folder.fsPath);
}
