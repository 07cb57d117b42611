// The language server, on stdin and stdout. The extension and `ulpscope lsp` both run this.
import { extname } from "node:path";
import {
  type ClientCapabilities,
  CodeActionKind,
  CodeLensRefreshRequest,
  createConnection,
  InlayHintRefreshRequest,
  TextDocumentSyncKind,
  TextDocuments,
} from "vscode-languageserver/node";
import { TextDocument } from "vscode-languageserver-textdocument";
import { version } from "../../package.json";
import { languageOf } from "../lint/relevance";
import { pathOf } from "./files";
import { followRun } from "./follow-run";
import { type RunMarks, SHOW_RUN } from "./marks";
import { OpenFile } from "./open-file";
import { Publisher } from "./publisher";
import { type InitializationOptions, readSettings } from "./settings";
import { Workspace } from "./workspace";

const connection = createConnection(process.stdin, process.stdout);
const documents = new TextDocuments(TextDocument);
const workspace = new Workspace();
const publisher = new Publisher(connection, workspace);
let abilities: ClientCapabilities["workspace"];

function refresh(): void {
  publisher.schedule();
  // An editor that fails to refresh will ask again on the next edit.
  const ask = (method: string) => connection.sendRequest(method).catch(() => {});
  if (abilities?.inlayHint?.refreshSupport) void ask(InlayHintRefreshRequest.method);
  if (abilities?.codeLens?.refreshSupport) void ask(CodeLensRefreshRequest.method);
}

function showRun(marks: RunMarks): void {
  workspace.overlay.show(marks);
  refresh();
}

connection.onInitialize(({ capabilities, initializationOptions, workspaceFolders, rootUri }) => {
  const { settings, isExtension, runDir }: InitializationOptions = initializationOptions ?? {};
  abilities = capabilities.workspace;
  workspace.settings = readSettings(settings);
  workspace.hasCommands = isExtension === true;
  const folders = workspaceFolders?.length
    ? workspaceFolders.map(({ uri }) => uri)
    : [rootUri ?? ""];
  const roots = folders.flatMap((uri) => pathOf(uri) ?? []);
  const root = roots[0] ?? process.cwd();
  workspace.overlay.originals.roots = roots;
  connection.onInitialized(() => {
    if (!isExtension)
      void followRun(root, typeof runDir === "string" ? runDir : undefined, showRun);
  });
  return {
    serverInfo: { name: "Ulpscope", version },
    capabilities: {
      textDocumentSync: TextDocumentSyncKind.Incremental,
      hoverProvider: true,
      inlayHintProvider: true,
      codeLensProvider: {},
      codeActionProvider: { codeActionKinds: [CodeActionKind.QuickFix] },
    },
  };
});

connection.onDidChangeConfiguration(({ settings }) => {
  // Some editors send null, only to say that something changed.
  if (!settings?.ulpscope) return;
  workspace.settings = readSettings(settings.ulpscope);
  refresh();
});
connection.onNotification(SHOW_RUN, showRun);
connection.onDidChangeWatchedFiles(() => publisher.schedule());

documents.onDidOpen(({ document }) => {
  // Editors do not agree on the names of languages.
  const language = languageOf(document.languageId) ?? languageOf(extname(document.uri).slice(1));
  if (language) workspace.files.set(document.uri, new OpenFile(document, language));
});
documents.onDidChangeContent(() => publisher.schedule());
documents.onDidClose(({ document }) => {
  workspace.files.delete(document.uri);
  publisher.schedule();
});

connection.onHover(({ textDocument, position }) => workspace.hover(textDocument.uri, position));
connection.onCodeLens(({ textDocument }) => workspace.lenses(textDocument.uri));
connection.onCodeAction(({ textDocument, range }) => workspace.actions(textDocument.uri, range));
connection.languages.inlayHint.on(({ textDocument, range }) =>
  workspace.hints(textDocument.uri, range),
);

documents.listen(connection);
connection.listen();
