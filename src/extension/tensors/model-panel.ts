import * as vscode from "vscode";
import { asFailure } from "../../failure";
import type { Followed } from "../../node/checkpoints/followed";
import type { FromModelPage, ToModelPage } from "../../protocol/check-page";
import { DEFAULT_QUESTION, type Fp8Question } from "../../quantize/effect";
import type { ModelEffects } from "../../quantize/model/budget";
import type { LayerRow } from "../../quantize/model/rows";
import {
  type ModelTable,
  tableAsJson,
  tableAsMarkdown,
  worstFirst,
} from "../../quantize/model/table";
import { showingFailure } from "../commands";
import { Page } from "../page";
import { whenOutdated } from "./outdated";

export interface ModelSubject {
  title: string;
  basis: ModelTable["basis"];
  /** The checkpoint on disk that is checked. */
  file?: Followed;
  /** A live check ends with all of its rows again, as the budget has decided them. */
  run(
    options: {
      signal: AbortSignal;
      onProgress(fraction: number): void;
      onParts(rows: LayerRow[]): void;
    },
    question: Fp8Question,
  ): Promise<{ rows: LayerRow[]; effects: ModelEffects } | undefined>;
  /** Shows one row's layer on the Check page. */
  open(name: string): unknown;
}

const EXPORTS = {
  json: { filter: "JSON", extension: "json" },
  markdown: { filter: "Markdown", extension: "md" },
};

/** The Check All Layers page. There is one at most, and each new check takes it over. */
export class ModelPanel implements vscode.Disposable {
  /** The last that the user asked. Check Layer takes its budget. */
  question = DEFAULT_QUESTION;
  private view?: { panel: vscode.WebviewPanel; page: Page<ToModelPage, FromModelPage> };
  private subject?: ModelSubject;
  private rows: LayerRow[] = [];
  private effects?: ModelEffects;
  private progress: ToModelPage["progress"] = { phase: "checking", fraction: 0 };
  private work = new AbortController();

  constructor(private readonly extensionUri: vscode.Uri) {}

  show(subject: ModelSubject): void {
    this.view ??= this.createView();
    this.view.panel.reveal();
    this.subject = subject;
    void this.run(subject);
  }

  dispose(): void {
    this.view?.panel.dispose();
  }

  private createView() {
    const panel = vscode.window.createWebviewPanel(
      "ulpscope.checkAll",
      "Check All Layers",
      vscode.ViewColumn.Active,
      { retainContextWhenHidden: true },
    );
    const page = new Page<ToModelPage, FromModelPage>(panel, this.extensionUri, "layers");
    page.onMessage((message) =>
      showingFailure(() => this.subject && this.serve(message, this.subject)),
    );
    panel.onDidDispose(() => {
      this.work.abort();
      this.view = undefined;
    });
    return { panel, page };
  }

  private serve(message: FromModelPage, subject: ModelSubject): unknown {
    switch (message.type) {
      case "ready":
        return this.update(this.progress);
      case "again":
        return this.run(subject);
      case "ask":
        this.question = message.question;
        return this.run(subject);
      case "open":
        return subject.open(message.name);
      case "export":
        return this.export(subject, message.format);
      case "copy":
        return vscode.env.clipboard.writeText(message.text);
      case "cancel":
        this.work.abort();
        return this.update({ phase: "cancelled" });
    }
  }

  private async run(subject: ModelSubject): Promise<void> {
    this.work.abort();
    this.work = new AbortController();
    const { signal } = this.work;
    const report = (progress: ToModelPage["progress"]) => {
      if (!signal.aborted) this.update(progress);
    };
    this.rows = [];
    this.effects = undefined;
    report({ phase: "checking", fraction: 0 });
    try {
      await subject.file?.mark();
      whenOutdated(subject.file, signal, (message) => {
        this.work.abort();
        this.rows = [];
        this.update({ phase: "outdated", message });
      });
      const live = await subject.run(
        {
          signal,
          onProgress: (fraction) => report({ phase: "checking", fraction }),
          onParts: (rows) => {
            if (!signal.aborted) this.rows = worstFirst(this.rows.concat(rows));
          },
        },
        this.question,
      );
      if (live && !signal.aborted)
        [this.rows, this.effects] = [worstFirst(live.rows), live.effects];
      report({ phase: "done" });
    } catch (error) {
      report({ phase: "failed", message: asFailure(error).message });
    }
  }

  private async export(
    { title, basis }: ModelSubject,
    format: keyof typeof EXPORTS,
  ): Promise<void> {
    const table = { basis, rows: this.rows, effects: this.effects };
    const { filter, extension } = EXPORTS[format];
    const folder = vscode.workspace.workspaceFolders?.[0]?.uri;
    const target = await vscode.window.showSaveDialog({
      defaultUri: folder && vscode.Uri.joinPath(folder, `layers.${extension}`),
      filters: { [filter]: [extension] },
    });
    if (!target) return;
    const text = format === "json" ? tableAsJson(table) : tableAsMarkdown(title, table);
    await vscode.workspace.fs.writeFile(target, new TextEncoder().encode(text));
    await vscode.window.showTextDocument(target);
  }

  private update(progress: ToModelPage["progress"]): void {
    this.progress = progress;
    if (!this.subject) return;
    const { title, basis } = this.subject;
    const { rows, effects, question } = this;
    this.view?.page.post({ title, table: { basis, rows, effects }, question, progress });
  }
}
