import * as vscode from "vscode";
import { registerCommands } from "../commands";
import { iconFreeText, linkFreeText } from "../text";
import type { DebugSessions } from "./sessions";

export interface Offer {
  label: string;
  take(): Promise<void>;
}

export interface ShownVerdict {
  id: string;
  session: vscode.DebugSession;
  /** A few words, for the status bar. */
  name: string;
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

  /** Takes the verdict's offer at `index`, unless another verdict has replaced it. */
  async take(id: string, index: number): Promise<void> {
    if (this.current?.id === id) await this.current.offers[index]?.take();
  }

  dispose(): void {
    vscode.Disposable.from(...this.subscriptions).dispose();
  }

  private set(verdict: ShownVerdict | undefined): void {
    this.current = verdict;
    if (verdict) {
      this.item.text = `$(lightbulb) What If: ${iconFreeText(verdict.name)}`;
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
  const items = offers.map(({ label, take }) => ({ title: label, take }));
  await (await vscode.window.showInformationMessage(linkFreeText(message), ...items))?.take();
}
