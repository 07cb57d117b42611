import { pathToFileURL } from "node:url";
import type { Connection, Diagnostic, PublishDiagnosticsParams } from "vscode-languageserver";
import { TextDocument } from "vscode-languageserver-textdocument";
import { readSource } from "./files";
import type { OpenFile } from "./open-file";
import { findingDiagnostic, hazardDiagnostic } from "./problems";
import type { Workspace } from "./workspace";

/** Keeps the editor's problems up to date: those of open files, and a run's in any file. */
export class Publisher {
  private sent = new Map<string, string>();
  private isDue = false;

  constructor(
    private readonly connection: Connection,
    private readonly workspace: Workspace,
  ) {}

  /** Waits for the messages that have already arrived, so that a burst of keys is checked once. */
  schedule(): void {
    if (this.isDue) return;
    this.isDue = true;
    setTimeout(() => {
      this.isDue = false;
      this.publish();
    }, 2);
  }

  private publish(): void {
    const current = new Map(this.problems().map((it) => [it.uri, it]));
    // These go first, because the editor may know a file by two spellings of one address.
    for (const uri of this.sent.keys()) {
      if (!current.has(uri)) void this.connection.sendDiagnostics({ uri, diagnostics: [] });
    }
    const earlier = this.sent;
    this.sent = new Map();
    for (const [uri, problems] of current) {
      const digest = JSON.stringify(problems);
      if (earlier.get(uri) !== digest) void this.connection.sendDiagnostics(problems);
      this.sent.set(uri, digest);
    }
  }

  private problems(): PublishDiagnosticsParams[] {
    const { files, overlay } = this.workspace;
    const closed = new Set(overlay.filesWithFindings);
    const inOpen = [...files.values()].map((file) => {
      const { document, path } = file;
      if (path) closed.delete(path);
      const findings = overlay.findingsIn(path, document).map(findingDiagnostic);
      const { uri, version } = document;
      return { uri, version, diagnostics: [...findings, ...this.hazardsIn(file)] };
    });
    const inClosed = [...closed].map((path) => {
      const uri = pathToFileURL(path).href;
      const document = TextDocument.create(uri, "python", 0, readSource(path)?.text ?? "");
      return { uri, diagnostics: overlay.findingsIn(path, document).map(findingDiagnostic) };
    });
    return [...inOpen, ...inClosed];
  }

  private hazardsIn(file: OpenFile): Diagnostic[] {
    try {
      return this.workspace.hazardsIn(file).map((hazard) => hazardDiagnostic(file, hazard));
    } catch (error) {
      // A bug in one rule must not take the run's marks down with it.
      this.connection.console.error(`Could not check ${file.document.uri}: ${error}`);
      return [];
    }
  }
}
