import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import * as vscode from "vscode";
import { DEFAULT_PYTHON } from "../../debug/configuration";

const isWindows = process.platform === "win32";

/** The part of ms-python.python's API that we use. */
interface PythonApi {
  environments: {
    getActiveEnvironmentPath(folder?: vscode.Uri): { path: string };
    resolveEnvironment(path: {
      path: string;
    }): Promise<{ executable: { uri?: vscode.Uri } } | undefined>;
  };
}

/** The interpreter for a launch configuration that names none. */
export async function workspacePython(folder: vscode.Uri | undefined): Promise<string> {
  return fromSetting(folder) ?? (await fromPythonExtension(folder)) ?? fromVenv(folder) ?? onPath();
}

function fromSetting(folder: vscode.Uri | undefined): string | undefined {
  const python = vscode.workspace.getConfiguration("ulpscope", folder).get<string>("python");
  if (!python || !folder) return python || undefined;
  return withFolder(python, folder.fsPath);
}

/** VS Code fills in variables in launch.json, but not in settings. */
export function withFolder(setting: string, folder: string): string {
  return setting.replace(/\$\{workspaceFolder\}/g, () => folder);
}

async function fromPythonExtension(folder: vscode.Uri | undefined): Promise<string | undefined> {
  try {
    const api = await vscode.extensions.getExtension<PythonApi>("ms-python.python")?.activate();
    const active = api?.environments.getActiveEnvironmentPath(folder);
    return active && (await api?.environments.resolveEnvironment(active))?.executable.uri?.fsPath;
  } catch {
    // It is optional, so a broken one is as good as none.
    return undefined;
  }
}

function fromVenv(folder: vscode.Uri | undefined): string | undefined {
  const inVenv = isWindows ? join("Scripts", "python.exe") : join("bin", "python");
  const python = folder && join(folder.fsPath, ".venv", inVenv);
  return python && existsSync(python) ? python : undefined;
}

function onPath(): string {
  const names = isWindows ? ["python.exe"] : ["python3", "python"];
  const candidates = (process.env.PATH ?? "")
    .split(delimiter)
    .filter(Boolean)
    .flatMap((folder) => names.map((name) => join(folder, name)));
  return candidates.find((path) => existsSync(path)) ?? DEFAULT_PYTHON;
}
