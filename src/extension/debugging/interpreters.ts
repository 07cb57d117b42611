// Tells the user of an interpreter that has no torch, and lets them choose another.
import * as vscode from "vscode";
import { launchPlan } from "../../debug/configuration";
import { lacksTorch } from "../../node/run/interpreter";
import { showingFailure } from "../commands";
import { iconFreeText, linkFreeText } from "../text";
import { knownPythons, workspacePython } from "./python";
import { copyOfLaunch, startFromSidebar } from "./start";

/** Resolves to false, and offers another, if a launch's interpreter is known to have no torch. */
export async function checkForTorch(
  folder: vscode.WorkspaceFolder | undefined,
  launch: vscode.DebugConfiguration,
  probePath: string,
): Promise<boolean> {
  if (launch.request !== "launch") return true;
  if (!(await lacksTorch(launchPlan(launch, probePath)))) return true;
  // Not awaited, or VS Code would show the launch as starting for as long as the question is open.
  void showingFailure(() => offerAnother(folder, launch));
  return false;
}

async function offerAnother(
  folder: vscode.WorkspaceFolder | undefined,
  launch: vscode.DebugConfiguration,
): Promise<void> {
  const workspace = (folder ?? vscode.workspace.workspaceFolders?.[0])?.uri;
  const isDefault = launch.python === (await workspacePython(workspace));
  const where = isDefault ? "" : ' It is the "python" of the launch configuration.';
  const text = `${launch.python} has no torch.${where} Choose the interpreter that you train with.`;
  if (!(await vscode.window.showErrorMessage(linkFreeText(text), "Choose Interpreter…"))) return;
  const python = await pickPython("The interpreter that has torch", workspace);
  if (!python) return;
  if (isDefault) {
    const { Workspace, Global } = vscode.ConfigurationTarget;
    const settings = vscode.workspace.getConfiguration("ulpscope", workspace);
    await settings.update("python", python, workspace ? Workspace : Global);
  }
  await startFromSidebar({ ...copyOfLaunch(launch), python }, folder);
}

export async function pickPython(
  placeHolder: string,
  workspace: vscode.Uri | undefined,
): Promise<string | undefined> {
  const known = (await knownPythons(workspace)).map((path) => ({
    label: iconFreeText(path),
    path,
  }));
  const other = { label: "Enter a path…", path: undefined, alwaysShow: true };
  const chosen = await vscode.window.showQuickPick([...known, other], { placeHolder });
  if (!chosen || chosen.path) return chosen?.path;
  const prompt = "The path of a Python interpreter";
  return (await vscode.window.showInputBox({ prompt, ignoreFocusOut: true }))?.trim() || undefined;
}
