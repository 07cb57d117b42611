// Makes `python -m ulpscope` work with nothing installed but the extension.
import { delimiter } from "node:path";
import * as vscode from "vscode";
import { installProbe } from "../../node/run/interpreter";
import { linkFreeText } from "../text";
import { pickPython } from "./interpreters";
import { needTrust } from "./python";

/** The settings through which a terminal or a task can get a PYTHONPATH of its own. */
const SOURCES = ["terminal.integrated", "tasks"];

/** Puts the bundled probe on the PYTHONPATH of the editor's new terminals. */
export function offerProbeInTerminals(
  { environmentVariableCollection: variables }: vscode.ExtensionContext,
  probePath: string,
): vscode.Disposable {
  const update = () => {
    variables.description = "Lets `python -m ulpscope` run with no install";
    if (!vscode.workspace.getConfiguration("ulpscope").get("terminalProbe")) variables.clear();
    else variables.append("PYTHONPATH", mayHavePythonPath() ? delimiter + probePath : probePath);
  };
  update();
  return vscode.workspace.onDidChangeConfiguration((change) => {
    const sections = ["ulpscope.terminalProbe", "python.terminal", ...SOURCES];
    if (sections.some((it) => change.affectsConfiguration(it))) update();
  });
}

/**
 * VS Code appends plain text. With no delimiter, that would spoil the last entry of a PYTHONPATH
 * that is set. With one, it gives an unset one an empty entry, which means the working directory.
 */
function mayHavePythonPath(): boolean {
  if (process.env.PYTHONPATH) return true;
  return [undefined, ...(vscode.workspace.workspaceFolders ?? [])].some((folder) => {
    const settings = vscode.workspace.getConfiguration(undefined, folder);
    const sources = JSON.stringify(SOURCES.map((it) => settings.get(it)));
    return /"PYTHONPATH":"/i.test(sources) || settings.get("python.terminal.useEnvFile");
  });
}

export async function chooseAndInstall(probePath: string, version: string): Promise<void> {
  needTrust();
  const workspace = vscode.workspace.workspaceFolders?.[0]?.uri;
  const python = await pickPython("The interpreter to install the probe into", workspace);
  if (!python) return;
  await installProbe(python, probePath, version);
  const text = `Installed the probe ${version} into ${python}. Start a trainer with: python -m ulpscope train.py`;
  void vscode.window.showInformationMessage(linkFreeText(text));
}
