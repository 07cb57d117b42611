import type * as vscode from "vscode";
import { registerCommands } from "../commands";
import type { Focus } from "../runs/focus";
import { ProfilePanel } from "./panel";

export function registerProfile(extensionUri: vscode.Uri, focus: Focus): vscode.Disposable[] {
  const panel = new ProfilePanel(extensionUri, focus);
  return [
    panel,
    ...registerCommands({
      profilePrecision: () => panel.profile(),
      showProfile: () => panel.show(),
    }),
  ];
}
