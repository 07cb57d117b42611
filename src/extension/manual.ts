// The manual with its pictures, which the extension's page in VS Code cannot show.
import * as vscode from "vscode";
import { registerCommands } from "./commands";

export function registerManual(extensionUri: vscode.Uri): vscode.Disposable[] {
  const manual = vscode.Uri.joinPath(extensionUri, "dist", "manual", "Ulpscope.md");
  return registerCommands({
    openManual: () => vscode.commands.executeCommand("markdown.showPreview", manual),
  });
}
