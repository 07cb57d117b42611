import { existsSync } from "node:fs";
import { readdir } from "node:fs/promises";
import { delimiter, join } from "node:path";
import * as vscode from "vscode";
import { DEFAULT_PYTHON } from "../../debug/configuration";
import { Failure } from "../../failure";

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

export function needTrust(): void {
  if (vscode.workspace.isTrusted) return;
  throw new Failure("untrusted", "Ulpscope runs no Python until you trust this workspace.");
}

/** The interpreter for a launch configuration that names none. */
export async function workspacePython(folder: vscode.Uri | undefined): Promise<string> {
  return (
    fromSetting(folder) ??
    (await fromPythonExtension(folder)) ??
    inVenvs(folder, [".venv"])[0] ??
    onPath()[0] ??
    DEFAULT_PYTHON
  );
}

/** The interpreters that can be found without running any, the workspace's own first. */
export async function knownPythons(folder: vscode.Uri | undefined): Promise<string[]> {
  const names = folder ? await readdir(folder.fsPath).catch(() => []) : [];
  const found = [await workspacePython(folder), await fromPythonExtension(folder)];
  return [...new Set([...found, ...inVenvs(folder, names), ...onPath()])].filter(
    (it) => it !== undefined,
  );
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

function inVenvs(folder: vscode.Uri | undefined, names: string[]): string[] {
  const inVenv = isWindows ? join("Scripts", "python.exe") : join("bin", "python");
  return folder ? names.map((name) => join(folder.fsPath, name, inVenv)).filter(existsSync) : [];
}

function onPath(): string[] {
  const names = isWindows ? ["python.exe"] : ["python3", "python"];
  return (process.env.PATH ?? "")
    .split(delimiter)
    .filter(Boolean)
    .flatMap((folder) => names.map((name) => join(folder, name)).find(existsSync) ?? []);
}
