import * as vscode from "vscode";
import { asFailure } from "../../failure";
import { comparedRuns, type FromComparePage, type ToComparePage } from "../../run/compare/page";
import type { Side } from "../../run/compare/side";
import { Page } from "../page";

/** Reads A and B as they are now. */
export type ReadSides = () => Promise<[Side, Side]>;

/** The Compare Runs page. There is one at most, and each new comparison takes it over. */
export class ComparePanel implements vscode.Disposable {
  private view?: { panel: vscode.WebviewPanel; page: Page<ToComparePage, FromComparePage> };
  private read?: ReadSides;
  private isSwapped = false;
  private state: ToComparePage = { phase: "reading" };
  private readings = 0;

  constructor(private readonly extensionUri: vscode.Uri) {}

  show(read: ReadSides): void {
    this.view ??= this.createView();
    this.view.panel.reveal();
    this.read = read;
    this.isSwapped = false;
    void this.compare();
  }

  dispose(): void {
    this.view?.panel.dispose();
  }

  private createView() {
    const panel = vscode.window.createWebviewPanel(
      "ulpscope.compareRuns",
      "Compare Runs",
      vscode.ViewColumn.Active,
    );
    const page = new Page<ToComparePage, FromComparePage>(panel, this.extensionUri, "compare");
    page.onMessage(({ type }) => {
      if (type === "swap") this.isSwapped = !this.isSwapped;
      return type === "ready" ? this.setState(this.state) : this.compare();
    });
    panel.onDidDispose(() => {
      this.view = this.read = undefined;
    });
    return { panel, page };
  }

  private async compare(): Promise<void> {
    if (!this.read) return;
    const reading = ++this.readings;
    this.setState({ phase: "reading" });
    const state = await this.read()
      .then(([a, b]): ToComparePage => {
        return { phase: "done", ...(this.isSwapped ? comparedRuns(b, a) : comparedRuns(a, b)) };
      })
      .catch((error): ToComparePage => ({ phase: "failed", message: asFailure(error).message }));
    if (reading === this.readings) this.setState(state);
  }

  private setState(state: ToComparePage): void {
    this.state = state;
    this.view?.page.post(state);
  }
}
