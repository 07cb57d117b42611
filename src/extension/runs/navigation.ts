// Opens the files that a run names. It may have run on another machine, or long ago.
import { existsSync } from "node:fs";
import * as vscode from "vscode";
import { Failure } from "../../failure";
import type { Finding } from "../../protocol/finding";

export async function openSource({
  file,
  line = 1,
}: Pick<Finding, "file" | "line">): Promise<void> {
  if (!file) return;
  const start = new vscode.Position(Math.max(0, line - 1), 0);
  await vscode.window.showTextDocument(existing(file), {
    selection: new vscode.Range(start, start),
  });
}

export async function openCheckpoint(path: string): Promise<void> {
  await vscode.commands.executeCommand("ulpscope.openAsCheckpoint", existing(path));
}

function existing(path: string): vscode.Uri {
  if (existsSync(path)) return vscode.Uri.file(path);
  throw new Failure(
    "not-found",
    `${path} is not here. It was moved or deleted, or the run was on another machine.`,
  );
}
