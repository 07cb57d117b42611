import * as vscode from "vscode";
import { SourceFiles } from "../../debug/source-files";
import { formatShare } from "../../protocol/format";
import type { Profile } from "../../protocol/profile";
import { describeGain } from "../../run/profile";
import { configuredMappings } from "../runs/path-mappings";

const LEAST_SHARE = 0.01;

/** Writes each line's share of the error after that line, in the editors that show it. */
export class LineShares implements vscode.Disposable {
  private readonly decoration = vscode.window.createTextEditorDecorationType({
    after: { color: new vscode.ThemeColor("editorCodeLens.foreground"), margin: "0 0 0 2em" },
  });
  private readonly subscriptions = [
    this.decoration,
    vscode.window.onDidChangeVisibleTextEditors(() => this.draw()),
    vscode.workspace.onDidChangeTextDocument(({ document, contentChanges }) => {
      if (!this.profile || contentChanges.length === 0) return;
      this.edited.add(document.uri.fsPath);
      this.draw();
    }),
  ];
  private profile?: Profile;
  /** Their lines may no longer be the ones that were measured. */
  private readonly edited = new Set<string>();

  show(profile: Profile | undefined): void {
    if (profile === this.profile) return;
    this.profile = profile;
    this.edited.clear();
    this.draw();
  }

  dispose(): void {
    vscode.Disposable.from(...this.subscriptions).dispose();
  }

  private draw(): void {
    const { profile } = this;
    const files = new SourceFiles(() => {});
    files.mappings = configuredMappings();
    for (const editor of vscode.window.visibleTextEditors) {
      const { document } = editor;
      const path = document.uri.fsPath;
      const lines = (this.edited.has(path) ? [] : (profile?.lines ?? []))
        .filter(
          ({ share, line }) => share >= LEAST_SHARE && line >= 1 && line <= document.lineCount,
        )
        .filter(({ file }) => vscode.Uri.file(files.toLocal(file)).fsPath === path);
      const marks = lines.map((line) => {
        const { end } = document.lineAt(line.line - 1).range;
        const gain = profile && describeGain(profile, line);
        const contentText = `${formatShare(line.share)} of the error${gain ? ` · in fp32: ${gain}` : ""}`;
        return { range: new vscode.Range(end, end), renderOptions: { after: { contentText } } };
      });
      editor.setDecorations(this.decoration, marks);
    }
  }
}
