import { basename, dirname, resolve } from "node:path";
import * as vscode from "vscode";
import { DEBUG_TYPE, launchPlan } from "../../debug/configuration";
import { Failure } from "../../failure";
import { addressKey } from "../../node/run/address";
import { RemoteRun } from "../../node/run/remote";
import { statusOfRun } from "../../node/run/source";
import { isRunning } from "../../run/run";
import { checkpointSettings } from "../checkpoints/sources";
import { registerCommands, showingFailure, showSidebar } from "../commands";
import type { RunCatalog } from "../runs/catalog";
import { configuredMappings } from "../runs/path-mappings";
import { iconFreeText } from "../text";
import { workspacePython } from "./python";
import { type DebugSessions, startFromSidebar } from "./sessions";
import type { Tokens } from "./tokens";

const MOST_SCRIPTS_OFFERED = 2000;

export function registerDebugging(
  extensionUri: vscode.Uri,
  catalog: RunCatalog,
  sessions: DebugSessions,
): vscode.Disposable[] {
  const probePath = vscode.Uri.joinPath(extensionUri, "dist", "probe").fsPath;
  return [
    vscode.debug.registerDebugAdapterDescriptorFactory(DEBUG_TYPE, {
      async createDebugAdapterDescriptor() {
        const { UlpscopeSession } = await import("../../debug/session");
        return new vscode.DebugAdapterInlineImplementation(new UlpscopeSession(probePath));
      },
    }),
    vscode.debug.registerDebugConfigurationProvider(DEBUG_TYPE, {
      // F5 with no launch.json gives an empty configuration.
      async resolveDebugConfiguration(_folder, configuration) {
        if (configuration.request) return configuration;
        const script = await chooseScript();
        return script && { ...configuration, type: DEBUG_TYPE, ...launchOf(script) };
      },
      resolveDebugConfigurationWithSubstitutedVariables: (folder, configuration) =>
        configuration.request === "launch"
          ? completeLaunch(folder?.uri, configuration, probePath)
          : completeAttach(folder?.uri, configuration, sessions.tokens),
    }),
    sessions.onDidStart((session) => showingFailure(() => follow(catalog, session.configuration))),
    ...registerCommands({
      async launch(uri?: vscode.Uri) {
        const script = uri instanceof vscode.Uri ? uri : await chooseScript();
        if (!script) return;
        await showSidebar();
        await startFromSidebar(launchOf(script), vscode.workspace.getWorkspaceFolder(script));
      },
    }),
  ];
}

function launchOf({ fsPath }: vscode.Uri) {
  return { request: "launch", name: basename(fsPath), program: fsPath };
}

/** Settles the run folder here, and not in the adapter, so that the sidebar knows it too. */
async function completeLaunch(
  folder: vscode.Uri | undefined,
  configuration: vscode.DebugConfiguration,
  probePath: string,
): Promise<vscode.DebugConfiguration> {
  if (!vscode.workspace.isTrusted) {
    throw new Failure("untrusted", "Ulpscope runs no Python until you trust this workspace.");
  }
  const base = folder?.fsPath ?? dirname(configuration.program ?? "");
  // A script outside the workspace, such as a library's example, still runs in its environment.
  const workspace = folder ?? vscode.workspace.workspaceFolders?.[0]?.uri;
  const completed = {
    ...configuration,
    cwd: resolve(base, configuration.cwd ?? ""),
    checkpointDtype: configuration.checkpointDtype ?? checkpointSettings().dtype,
    python: configuration.python || (await workspacePython(workspace)),
  };
  return { ...completed, runDir: launchPlan(completed, probePath).runDir };
}

async function completeAttach(
  folder: vscode.Uri | undefined,
  configuration: vscode.DebugConfiguration,
  tokens: Tokens,
): Promise<vscode.DebugConfiguration | undefined> {
  const { runDir, url, token } = configuration;
  const base = (folder ?? vscode.workspace.workspaceFolders?.[0]?.uri)?.fsPath ?? "";
  // An attach from the sidebar has no launch.json in which to say them.
  const pathMappings = configuredMappings(folder);
  const completed = { pathMappings, cwd: base, ...configuration };
  if (typeof runDir === "string" && runDir) return { ...completed, runDir: resolve(base, runDir) };
  if (typeof url !== "string" || !url || token) return completed;
  const address = await tokens.complete(url);
  return address && { ...completed, ...address };
}

/** Brings a debugged run into the sidebar, wherever it is. */
async function follow(catalog: RunCatalog, { runDir, url, token }: vscode.DebugConfiguration) {
  if (runDir) return catalog.refresh(catalog.addFolder(runDir));
  const known = catalog.get(addressKey(url));
  if (known && isRunning(statusOfRun(known))) return;
  catalog.add(await RemoteRun.connect({ url, token }));
}

/** The Python file that is being edited, or else one that the user picks. */
async function chooseScript(): Promise<vscode.Uri | undefined> {
  const active = vscode.window.activeTextEditor?.document;
  if (active?.languageId === "python" && !active.isUntitled) return active.uri;

  const notScripts = "**/{.*,node_modules,site-packages}/**";
  const scripts = await vscode.workspace.findFiles("**/*.py", notScripts, MOST_SCRIPTS_OFFERED);
  if (scripts.length === 0) {
    throw new Failure("no-script", "Open the Python script that trains your model, and try again.");
  }
  const items = scripts
    .map((uri) => ({ label: iconFreeText(vscode.workspace.asRelativePath(uri)), uri }))
    .sort((a, b) => a.label.localeCompare(b.label));
  return (await vscode.window.showQuickPick(items, { placeHolder: "Training script to run" }))?.uri;
}
