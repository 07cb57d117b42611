import { readFile } from "node:fs/promises";
import { dirname, resolve } from "node:path";
import * as vscode from "vscode";
import { DEBUG_TYPE, launchPlan } from "../../debug/configuration";
import { addressKey } from "../../node/run/address";
import { RemoteRun } from "../../node/run/remote";
import { statusOfRun } from "../../node/run/source";
import { isRunning } from "../../run/run";
import { checkpointSettings } from "../checkpoints/sources";
import { registerCommands, showingFailure } from "../commands";
import type { RunCatalog } from "../runs/catalog";
import { configuredMappings } from "../runs/path-mappings";
import { checkForTorch } from "./interpreters";
import { chooseScript, Launcher } from "./launch";
import { chooseAndInstall, offerProbeInTerminals } from "./probe-install";
import { needTrust, workspacePython } from "./python";
import type { DebugSessions } from "./sessions";
import type { Tokens } from "./tokens";

export function registerDebugging(
  context: vscode.ExtensionContext,
  catalog: RunCatalog,
  sessions: DebugSessions,
): vscode.Disposable[] {
  const probePath = vscode.Uri.joinPath(context.extensionUri, "dist", "probe").fsPath;
  const launcher = new Launcher(sessions, context.workspaceState);
  return [
    vscode.debug.registerDebugAdapterDescriptorFactory(DEBUG_TYPE, {
      async createDebugAdapterDescriptor(session) {
        const { UlpscopeSession } = await import("../../debug/session");
        const { workspaceFolder, configuration } = session;
        // A script may need torch only through a library, which shows when it fails.
        const failed = () => void checkForTorch(workspaceFolder, configuration, probePath);
        const host = { ...sessions.hostFor(session), failed };
        return new vscode.DebugAdapterInlineImplementation(new UlpscopeSession(probePath, host));
      },
    }),
    vscode.debug.registerDebugConfigurationProvider(DEBUG_TYPE, {
      // F5 with no launch.json gives an empty configuration.
      async resolveDebugConfiguration(_folder, configuration) {
        if (configuration.request) return configuration;
        const script = await chooseScript();
        return (
          script && { ...configuration, type: DEBUG_TYPE, ...launcher.configurationOf(script) }
        );
      },
      resolveDebugConfigurationWithSubstitutedVariables: (folder, configuration) =>
        configuration.request === "launch"
          ? completeLaunch(folder, configuration, probePath)
          : completeAttach(folder?.uri, configuration, sessions.tokens),
    }),
    sessions.onDidStart((configuration) => showingFailure(() => follow(catalog, configuration))),
    offerProbeInTerminals(context, probePath),
    ...registerCommands({
      launch: (uri?: unknown) => launcher.launch(uri),
      launchWithArguments: (uri?: unknown) => launcher.launchWithArguments(uri),
      installProbe: () => chooseAndInstall(probePath, context.extension.packageJSON.version),
    }),
  ];
}

/** Undefined if the launch cannot go ahead, and the user has been told why. */
async function completeLaunch(
  folder: vscode.WorkspaceFolder | undefined,
  configuration: vscode.DebugConfiguration,
  probePath: string,
): Promise<vscode.DebugConfiguration | undefined> {
  needTrust();
  const base = folder?.uri.fsPath ?? dirname(configuration.program ?? "");
  // A script outside the workspace, such as a library's example, still runs in its environment.
  const workspace = (folder ?? vscode.workspace.workspaceFolders?.[0])?.uri;
  const completed = {
    ...configuration,
    cwd: resolve(base, configuration.cwd ?? ""),
    checkpointDtype: configuration.checkpointDtype ?? checkpointSettings().dtype,
    python: configuration.python || (await workspacePython(workspace)),
  };
  const { entry } = launchPlan(completed, probePath);
  const source = "program" in entry ? await readFile(entry.program, "utf8").catch(() => "") : "";
  const importsTorch = /^(import|from) +torch\b/m.test(source);
  if (importsTorch && !(await checkForTorch(folder, completed, probePath))) return undefined;
  return completed;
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
