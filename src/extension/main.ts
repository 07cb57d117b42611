import type * as vscode from "vscode";
import { registerCheckpoints } from "./checkpoints/register";
import { registerDebugCommands } from "./debugging/commands";
import { registerDebugging } from "./debugging/register";
import { DebugSessions } from "./debugging/sessions";
import { registerExample } from "./example";
import { registerLanguage } from "./language/register";
import { registerRunActions } from "./runs/actions";
import { attachToWaitingRuns, notifyOfFaults } from "./runs/alerts";
import { RunCatalog } from "./runs/catalog";
import { RunDiscovery } from "./runs/discovery";
import { Focus } from "./runs/focus";
import { registerSidebar } from "./sidebar/register";
import { registerTensorViews } from "./tensors/register";

export function activate(context: vscode.ExtensionContext): void {
  const { extensionUri } = context;
  const tensorViews = registerTensorViews(context);
  const catalog = new RunCatalog();
  const sessions = new DebugSessions(context.secrets);
  const focus = new Focus(catalog, sessions);
  const discovery = new RunDiscovery(catalog);

  context.subscriptions.push(
    discovery,
    focus,
    sessions,
    catalog,
    ...registerDebugging(extensionUri, catalog, sessions),
    ...registerDebugCommands({ extensionUri, catalog, sessions, focus, tensorViews }),
    ...registerRunActions(catalog, discovery, sessions, focus),
    ...registerSidebar({ extensionUri, catalog, sessions, focus, tensorViews }),
    ...registerCheckpoints(context, focus, tensorViews),
    ...registerLanguage(context.asAbsolutePath("dist"), focus),
    ...registerExample(context),
    attachToWaitingRuns(catalog, sessions),
    notifyOfFaults(catalog, sessions, focus),
  );
}
