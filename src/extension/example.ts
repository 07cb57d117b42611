// The walkthrough's first step.
import { existsSync } from "node:fs";
import { copyFile, mkdir } from "node:fs/promises";
import { join } from "node:path";
import * as vscode from "vscode";
import { registerCommands } from "./commands";
import { needTrust } from "./debugging/python";

export function registerExample(context: vscode.ExtensionContext): vscode.Disposable[] {
  return registerCommands({
    async runExample() {
      needTrust();
      const script = vscode.Uri.file(await copyOfExample(context));
      await vscode.window.showTextDocument(script, { preview: false });
      await vscode.commands.executeCommand("ulpscope.launch", script);
    },
  });
}

/** Outside the workspace, so as to leave no file there, and made once, so as to keep edits. */
async function copyOfExample(context: vscode.ExtensionContext): Promise<string> {
  const folder = join(context.globalStorageUri.fsPath, context.extension.packageJSON.version);
  const copy = join(folder, "example.py");
  await mkdir(folder, { recursive: true });
  if (!existsSync(copy)) await copyFile(context.asAbsolutePath("dist/example.py"), copy);
  return copy;
}
