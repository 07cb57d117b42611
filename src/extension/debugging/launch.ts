// Debug Training Script: which script, with which arguments, and only once for a double click.
import { basename } from "node:path";
import * as vscode from "vscode";
import { splitArguments } from "../../debug/arguments";
import { asFailure, Failure } from "../../failure";
import { redact } from "../../protocol/redact";
import { showSidebar } from "../commands";
import { iconFreeText, linkFreeText } from "../text";
import type { DebugSessions } from "./sessions";
import { startFromSidebar } from "./start";

const MOST_SCRIPTS_OFFERED = 2000;

export class Launcher {
  private readonly starting = new Set<string>();

  constructor(
    private readonly sessions: DebugSessions,
    private readonly state: vscode.Memento,
  ) {}

  /** The launch configuration for a script, with the arguments that it was last given. */
  configurationOf({ fsPath: program }: vscode.Uri) {
    const line = this.state.get(argumentsKey(program), "");
    const name = redact(`${basename(program)} ${line}`).trim();
    return { request: "launch", name, program, args: splitArguments(line) };
  }

  async launch(given?: unknown): Promise<void> {
    const script = await scriptIn(given);
    if (!script || this.starting.has(script.fsPath)) return;
    if (this.sessions.isDebugging(script.fsPath)) {
      const text = linkFreeText(`${basename(script.fsPath)} is already running.`);
      if (!(await vscode.window.showInformationMessage(text, "Start Another"))) return;
    }
    this.starting.add(script.fsPath);
    try {
      await showSidebar();
      const folder = vscode.workspace.getWorkspaceFolder(script);
      await startFromSidebar(this.configurationOf(script), folder);
    } finally {
      this.starting.delete(script.fsPath);
    }
  }

  async launchWithArguments(given?: unknown): Promise<void> {
    const script = await scriptIn(given);
    if (!script) return;
    const key = argumentsKey(script.fsPath);
    const line = await vscode.window.showInputBox({
      title: `Debug ${basename(script.fsPath)}`,
      prompt: "The script's arguments. Debug Training Script uses them from now on",
      placeHolder: '--lr 3e-4 --name "first try"',
      value: this.state.get(key, ""),
      validateInput: whyNotArguments,
    });
    if (line === undefined) return;
    await this.state.update(key, line.trim() || undefined);
    await this.launch(script);
  }
}

function argumentsKey(program: string): string {
  return `arguments ${program}`;
}

function whyNotArguments(line: string): string | undefined {
  try {
    splitArguments(line);
    return undefined;
  } catch (error) {
    return asFailure(error).message;
  }
}

function scriptIn(given: unknown): Promise<vscode.Uri | undefined> {
  return given instanceof vscode.Uri ? Promise.resolve(given) : chooseScript();
}

/** The Python file that is being edited, or else one that the user picks. */
export async function chooseScript(): Promise<vscode.Uri | undefined> {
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
