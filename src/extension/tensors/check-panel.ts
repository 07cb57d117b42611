import * as vscode from "vscode";
import { asFailure } from "../../failure";
import type {
  CheckedTensors,
  CheckState,
  FromCheckPage,
  ToCheckPage,
} from "../../protocol/check-page";
import { Page } from "../page";

/** Something to check, which can be checked again. */
export interface Subject {
  title: string;
  /** A shorter name, for the editor's tab. */
  tab: string;
  /** The page says that it is waiting for the trainer until the first progress. */
  run(options: {
    signal: AbortSignal;
    onProgress(fraction: number): void;
  }): Promise<CheckedTensors>;
}

/** The Check page. There is one at most, and each new check takes it over. */
export class CheckPanel implements vscode.Disposable {
  private view?: { panel: vscode.WebviewPanel; page: Page<ToCheckPage, FromCheckPage> };
  private subject?: Subject;
  private state: CheckState = { phase: "waiting" };
  private work = new AbortController();

  constructor(private readonly extensionUri: vscode.Uri) {}

  show(subject: Subject): void {
    this.view ??= this.createView();
    this.view.panel.title = `Check: ${subject.tab}`;
    this.view.panel.reveal();
    this.subject = subject;
    void this.run();
  }

  dispose(): void {
    this.view?.panel.dispose();
  }

  private createView() {
    const panel = vscode.window.createWebviewPanel(
      "ulpscope.check",
      "Check",
      vscode.ViewColumn.Active,
      {
        retainContextWhenHidden: true,
      },
    );
    const page = new Page<ToCheckPage, FromCheckPage>(panel.webview, this.extensionUri, "check");
    page.onMessage(({ type }) => {
      if (type === "ready") this.setState(this.state);
      if (type === "again") void this.run();
      if (type === "cancel") {
        this.work.abort();
        this.setState({ phase: "cancelled" });
      }
    });
    panel.onDidDispose(() => {
      this.work.abort();
      this.view = undefined;
    });
    return { panel, page };
  }

  private async run(): Promise<void> {
    if (!this.subject) return;
    this.work.abort();
    this.work = new AbortController();
    const { signal } = this.work;
    // A check that was cancelled or replaced may still answer, and must not reach the page.
    const report = (state: CheckState) => {
      if (!signal.aborted) this.setState(state);
    };
    report({ phase: "waiting" });
    try {
      const onProgress = (fraction: number) => report({ phase: "checking", fraction });
      report({ phase: "done", ...(await this.subject.run({ signal, onProgress })) });
    } catch (error) {
      report({ phase: "failed", message: asFailure(error).message });
    }
  }

  private setState(state: CheckState): void {
    this.state = state;
    if (this.subject) this.view?.page.post({ title: this.subject.title, ...state });
  }
}
