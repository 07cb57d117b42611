// Talks to `ulpscope lsp` as an editor would.
import { spawn } from "node:child_process";
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";
import { onTestFinished, vi } from "vitest";
import {
  createMessageConnection,
  type Diagnostic,
  type Hover,
  type InlayHint,
  type MarkupContent,
  type PublishDiagnosticsParams,
  StreamMessageReader,
  StreamMessageWriter,
} from "vscode-languageserver/node";
import { cli } from "../paths";

export const uriOf = (path: string) => pathToFileURL(path).href;

/** Retries `attempt` until it no longer throws. The limit only catches hangs. */
export const soon = <T>(attempt: () => T | Promise<T>) => vi.waitFor(attempt, { timeout: 30_000 });

export async function startServer(folder: string, initializationOptions = {}) {
  const child = spawn(process.execPath, [cli, "lsp", "--stdio"]);
  const rpc = createMessageConnection(
    new StreamMessageReader(child.stdout),
    new StreamMessageWriter(child.stdin),
  );
  onTestFinished(() => {
    rpc.dispose();
    child.kill();
  });
  const published = new Map<string, Diagnostic[]>();
  rpc.onNotification("textDocument/publishDiagnostics", (params: PublishDiagnosticsParams) => {
    published.set(params.uri, params.diagnostics);
  });
  rpc.listen();
  await rpc.sendRequest("initialize", {
    rootUri: uriOf(folder),
    capabilities: {},
    initializationOptions,
  });
  await rpc.sendNotification("initialized", {});

  let version = 0;
  const ask = <Result>(method: string, path: string, params = {}) =>
    rpc.sendRequest<Result>(`textDocument/${method}`, {
      textDocument: { uri: uriOf(path) },
      ...params,
    });
  return {
    rpc,
    ask,
    problems: (path: string) => published.get(uriOf(path)),
    open: (path: string, text = readFileSync(path, "utf8")) =>
      rpc.sendNotification("textDocument/didOpen", {
        textDocument: { uri: uriOf(path), languageId: "python", version: ++version, text },
      }),
    change: (path: string, text: string) =>
      rpc.sendNotification("textDocument/didChange", {
        textDocument: { uri: uriOf(path), version: ++version },
        contentChanges: [{ text }],
      }),
    /** "line:character label" */
    async hints(path: string) {
      const range = { start: { line: 0, character: 0 }, end: { line: 9999, character: 0 } };
      const hints = await ask<InlayHint[]>("inlayHint", path, { range });
      return hints.map(({ position, label }) => `${position.line}:${position.character} ${label}`);
    },
    async hover(path: string, line: number, character: number) {
      const hover = await ask<Hover | null>("hover", path, { position: { line, character } });
      return (hover?.contents as MarkupContent | undefined)?.value;
    },
  };
}
