import * as vscode from "vscode";

/** A codicon, in the theme's colour of that name. */
export function icon(name: string, color?: string): vscode.ThemeIcon {
  return new vscode.ThemeIcon(name, color ? new vscode.ThemeColor(color) : undefined);
}
