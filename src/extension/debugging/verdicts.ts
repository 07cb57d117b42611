import * as vscode from "vscode";
import { registerCommands } from "../commands";
import { iconFreeText, linkFreeText } from "../text";
import type { DebugSessions } from "./sessions";

export interface Offer {
  label: string;
  take(): Promise<void>;
}

export interface ShownVerdict {
  session: vscode.DebugSession;
  message: string;
  offers: Offer[];
}

/** Keeps the latest What If verdict in view until its stop is over. A notification hides itself. */
export class Verdicts implements vscode.Disposable {
  private readonly changed = new vscode.EventEmitter<void>();
  readonly onDidChange = this.changed.event;
  current?: ShownVerdict;

  private readonly item = vscode.window.createStatusBarItem(
    "verdict",
    vscode.StatusBarAlignment.Left,
  );
  private readonly subscriptions: vscode.Disposable[];

  constructor(sessions: DebugSessions) {
    this.item.name = "Ulpscope What If";
    this.item.command = "ulpscope.showVerdict";
    this.subscriptions = [
      this.changed,
      this.item,
      sessions.onDidEndStop((session) => session === this.current?.session && this.set(undefined)),
      ...registerCommands({ showVerdict: () => this.current && notify(this.current) }),
    ];
  }

  show(verdict: ShownVerdict): Promise<void> {
    this.set(verdict);
    return notify(verdict);
  }

  dispose(): void {
    vscode.Disposable.from(...this.subscriptions).dispose();
  }

  private set(verdict: ShownVerdict | undefined): void {
    this.current = verdict;
    if (verdict) {
      // The first sentence is the verdict's name. The rest would not fit.
      this.item.text = `$(lightbulb) What If: ${iconFreeText(verdict.message.split(". ")[0] ?? "")}`;
      this.item.tooltip = verdict.message;
      this.item.show();
    } else {
      this.item.hide();
    }
    this.changed.fire();
  }
}

/** It cannot be taken back, so its buttons may be pressed after the stop. They then refuse. */
async function notify({ message, offers }: ShownVerdict): Promise<void> {
  const labels = offers.map(({ label }) => label);
  const choice = await vscode.window.showInformationMessage(linkFreeText(message), ...labels);
  await offers.find(({ label }) => label === choice)?.take();
}
