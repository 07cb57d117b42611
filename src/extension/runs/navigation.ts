// Opens the files that a run names. It may have run on another machine, or long ago.
import { existsSync } from "node:fs";
import * as vscode from "vscode";
import { SourceFiles } from "../../debug/source-files";
import { Failure } from "../../failure";
import type { RunSource } from "../../node/run/source";
import type { Finding } from "../../protocol/finding";
import { whereSaveIs } from "../checkpoints/saves";
import { configuredMappings } from "./path-mappings";

export async function openSource(
  { file, line = 1 }: Pick<Finding, "file" | "line">,
  viewColumn?: vscode.ViewColumn,
): Promise<void> {
  if (!file) return;
  const start = new vscode.Position(Math.max(0, line - 1), 0);
  await vscode.window.showTextDocument(existing(file), {
    viewColumn,
    selection: new vscode.Range(start, start),
  });
}

/** With `run`, a save of that run is followed to where it was renamed. */
export async function openCheckpoint(path: string, run?: RunSource): Promise<void> {
  const now = run && !existsSync(path) ? await whereSaveIs(run, path) : path;
  if (now) await vscode.commands.executeCommand("ulpscope.openAsCheckpoint", existing(now));
}

function existing(path: string): vscode.Uri {
  const files = new SourceFiles(() => {});
  files.mappings = configuredMappings();
  const found = [files.toLocal(path), path].find(existsSync);
  if (found) return vscode.Uri.file(found);
  throw new Failure(
    "not-found",
    `${path} is not here. It was moved or deleted, or the run was on another machine: then set ulpscope.pathMappings.`,
  );
}
