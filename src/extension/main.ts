import type * as vscode from "vscode";
import { registerCheckpoints } from "./checkpoints/register";
import { Shelf } from "./checkpoints/shelf";
import { showingFailure } from "./commands";
import { registerCompare } from "./compare/register";
import { registerDebugCommands } from "./debugging/commands";
import { LaunchedRuns } from "./debugging/launched-runs";
import { registerDebugging } from "./debugging/register";
import { DebugSessions } from "./debugging/sessions";
import { Verdicts } from "./debugging/verdicts";
import { registerExample } from "./example";
import { registerLanguage } from "./language/register";
import { registerManual } from "./manual";
import { registerPages } from "./pages/register";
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
  const launchedRuns = new LaunchedRuns(context.workspaceState, context.secrets);
  const sessions = new DebugSessions(context.secrets, launchedRuns);
  const verdicts = new Verdicts(sessions);
  const focus = new Focus(catalog, sessions);
  const discovery = new RunDiscovery(catalog, context.workspaceState);
  const shelf = new Shelf(focus, context.workspaceState);

  context.subscriptions.push(
    shelf,
    discovery,
    focus,
    verdicts,
    sessions,
    catalog,
    ...registerDebugging(context, catalog, sessions),
    ...registerDebugCommands({ extensionUri, catalog, sessions, focus, tensorViews, verdicts }),
    ...registerRunActions(catalog, discovery, sessions, focus),
    ...registerSidebar({ catalog, sessions, focus, tensorViews }),
    ...registerPages({ extensionUri, catalog, sessions, focus, tensorViews, verdicts, shelf }),
    ...registerCheckpoints(context, focus, tensorViews, shelf),
    ...registerLanguage(context.asAbsolutePath("dist"), focus),
    ...registerCompare(extensionUri, catalog),
    ...registerExample(context),
    ...registerManual(extensionUri),
    attachToWaitingRuns(catalog, sessions),
    notifyOfFaults(catalog, sessions, launchedRuns, focus),
  );
  void showingFailure(() => launchedRuns.reattach(catalog));
}
