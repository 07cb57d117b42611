import type * as vscode from "vscode";
import type { Focus } from "../runs/focus";

export function registerLanguage(_dist: string, _focus: Focus): vscode.Disposable[] {
  return [];
}
