import { createRequire } from "node:module";
import { join } from "node:path";
import * as vscode from "vscode";
import { Failure } from "../../failure";
import { isRelevant, languageOf } from "../../lint/relevance";
import { findingsOf } from "../../run/run";
import type { LayerName } from "../../server/marks";
import { registerCommands } from "../commands";
import type { Focus } from "../runs/focus";
import type * as Client from "./client";

/** Longer documents are data, and are not searched on every key. */
const MOST_LINES = 50_000;

/** Starts the language server once an open file or the shown run gives it something to do. */
export function registerLanguage(dist: string, focus: Focus): vscode.Disposable[] {
  let client: vscode.Disposable | undefined;
  const startIf = (isWanted: () => boolean) => {
    if (client || !isWanted()) return;
    const { startClient }: typeof Client = createRequire(join(dist, "/"))("./language-client.js");
    client = startClient(dist, focus);
  };
  const consider = () =>
    startIf(() => runHasMarks(focus) || vscode.workspace.textDocuments.some(mayHaveHazards));
  // After activation, whose time the client's loading would add to.
  const firstLook = setTimeout(consider);

  return [
    vscode.workspace.onDidOpenTextDocument(consider),
    vscode.workspace.onDidChangeTextDocument(({ document }) =>
      startIf(() => mayHaveHazards(document)),
    ),
    focus.onDidChange(() => startIf(() => runHasMarks(focus))),
    ...registerCommands({
      checkNamedLayer: (name: LayerName) => checkNamedLayer(focus, name),
      ignoreRule,
    }),
    new vscode.Disposable(() => {
      clearTimeout(firstLook);
      client?.dispose();
    }),
  ];
}

function mayHaveHazards(document: vscode.TextDocument): boolean {
  const language = languageOf(document.languageId);
  const isUsers = ["file", "untitled"].includes(document.uri.scheme);
  if (!language || !isUsers || document.lineCount > MOST_LINES) return false;
  return isRelevant(language, document.getText());
}

function runHasMarks({ shown }: Focus): boolean {
  if (!shown) return false;
  return shown.process.models.size > 0 || findingsOf(shown.run.processes).length > 0;
}

async function checkNamedLayer(focus: Focus, name: LayerName): Promise<void> {
  const layer = focus.shown && focus.layersOf(focus.shown.process).named(name);
  if (!layer) {
    throw new Failure("no-layer", "That layer is not in the run now shown. Pick its run in Runs.");
  }
  await vscode.commands.executeCommand("ulpscope.checkLayer", layer);
}

async function ignoreRule(rule: string): Promise<void> {
  const settings = vscode.workspace.getConfiguration("ulpscope.lint");
  const { Global, Workspace } = vscode.ConfigurationTarget;
  const ignored = new Set([...settings.get<string[]>("ignore", []), rule]);
  await settings.update(
    "ignore",
    [...ignored],
    vscode.workspace.workspaceFolders ? Workspace : Global,
  );
}
