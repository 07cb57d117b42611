import type * as vscode from "vscode";
import { asFailure, Failure } from "../../failure";
import type { InspectPart } from "../../node/tensors/checkpoint-jobs";
import { runJob } from "../../node/tensors/run-job";
import type { FromCheckpointPage, ToCheckpointPage } from "../../protocol/checkpoint-page";
import { Page } from "../page";

/** Shows a checkpoint's tensors at once, then their statistics as a worker finds them. */
export class CheckpointEditor implements vscode.CustomReadonlyEditorProvider {
  constructor(
    private readonly extensionUri: vscode.Uri,
    private readonly check: (path: string, tensor: string) => void,
  ) {}

  openCustomDocument(uri: vscode.Uri): vscode.CustomDocument {
    return { uri, dispose() {} };
  }

  resolveCustomEditor({ uri }: vscode.CustomDocument, panel: vscode.WebviewPanel): void {
    const page = new Page<ToCheckpointPage, FromCheckpointPage>(
      panel.webview,
      this.extensionUri,
      "checkpoint",
    );
    let work = new AbortController();
    page.onMessage((message) => {
      switch (message.type) {
        case "read":
          work.abort();
          work = new AbortController();
          return void read(uri, work.signal, (update) => page.post(update));
        case "cancel":
          work.abort();
          return page.post({ type: "scan", scan: { phase: "cancelled" } });
        case "check":
          return this.check(uri.fsPath, message.tensor);
      }
    });
    panel.onDidDispose(() => work.abort());
  }
}

async function read(
  uri: vscode.Uri,
  signal: AbortSignal,
  post: (message: ToCheckpointPage) => void,
): Promise<void> {
  const onProgress = (fraction: number) =>
    post({ type: "scan", scan: { phase: "scanning", fraction } });
  const onParts = (parts: InspectPart[]) => {
    for (const part of parts) if ("listing" in part) post({ type: "listing", ...part });
    const statistics = parts.flatMap(
      (part) => ("details" in part && part.details.statistics) || [],
    );
    post({ type: "statistics", statistics });
  };

  post({ type: "reset" });
  try {
    const input = { location: { path: pathOnDisk(uri) }, stats: true };
    await runJob("inspect", input, { signal, onProgress, onParts });
    post({ type: "scan", scan: { phase: "done" } });
  } catch (error) {
    if (signal.aborted) return;
    post({ type: "scan", scan: { phase: "failed", message: asFailure(error).message } });
  }
}

/** Other schemes, such as a Git revision's, have a path too, but it names different bytes. */
function pathOnDisk(uri: vscode.Uri): string {
  if (uri.scheme === "file") return uri.fsPath;
  throw new Failure(
    "unsupported",
    `This is a "${uri.scheme}" document, and Ulpscope reads only files on disk. Save a copy, then open that.`,
  );
}
