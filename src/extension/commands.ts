import * as vscode from "vscode";
import { asFailure } from "../failure";
import { linkFreeText } from "./text";

/** Registers each handler as the command `ulpscope.<name>`. */
export function registerCommands(
  handlers: Record<string, (...args: never[]) => unknown>,
): vscode.Disposable[] {
  return Object.entries(handlers).map(([name, handler]) =>
    vscode.commands.registerCommand(`ulpscope.${name}`, (...args: never[]) =>
      showingFailure(() => handler(...args)),
    ),
  );
}

/** Runs something that the user asked for, and tells them if it fails. */
export async function showingFailure(action: () => unknown): Promise<void> {
  try {
    await action();
  } catch (error) {
    // Without a button, VS Code shows only the first line, and the way out comes last.
    void vscode.window.showErrorMessage(linkFreeText(asFailure(error).message), "Close");
  }
}

const contexts = new Map<string, unknown>();

/** Sets `ulpscope.<key>` for the `when` clauses of package.json. */
export function setContext(key: string, value: string | boolean): void {
  if (contexts.get(key) === value) return;
  contexts.set(key, value);
  void vscode.commands.executeCommand("setContext", `ulpscope.${key}`, value);
}

export function showSidebar(): Thenable<unknown> {
  return vscode.commands.executeCommand("workbench.view.extension.ulpscope");
}
