import * as vscode from "vscode";
import { DEBUG_TYPE } from "../../debug/configuration";

interface Configuration {
  request: string;
  name: string;
  [field: string]: unknown;
}

/** Starts a session without turning the sidebar to Run and Debug. */
export function startFromSidebar(
  configuration: Configuration,
  folder?: vscode.WorkspaceFolder,
): Thenable<boolean> {
  const isAttach = configuration.request === "attach";
  // An attached trainer prints in its own terminal, so the Debug Console has little to say.
  const internalConsoleOptions = isAttach ? "neverOpen" : "openOnSessionStart";
  return vscode.debug.startDebugging(
    folder,
    { type: DEBUG_TYPE, internalConsoleOptions, ...configuration },
    { suppressDebugView: true, suppressSaveBeforeStart: isAttach || "reattach" in configuration },
  );
}

/** A session's configuration, without VS Code's bookkeeping, whose names begin with "__". */
export function copyOfLaunch(launch: vscode.DebugConfiguration): Configuration {
  const fields = Object.entries(launch).filter(([name]) => !/^(__|reattach$)/.test(name));
  return { ...Object.fromEntries(fields), request: launch.request, name: launch.name };
}
