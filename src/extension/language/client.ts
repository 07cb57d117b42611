// A bundle of its own, loaded when the server is first needed, so that activation stays quick.
import { join } from "node:path";
import * as vscode from "vscode";
import { LanguageClient, TransportKind } from "vscode-languageclient/node";
import { marksOf, revisionOf, SHOW_RUN } from "../../server/marks";
import type { InitializationOptions } from "../../server/settings";
import type { Focus } from "../runs/focus";

/** Starts the language server, and keeps it told of the run that the sidebar shows. */
export function startClient(dist: string, focus: Focus): vscode.Disposable {
  const watcher = vscode.workspace.createFileSystemWatcher("**/*.py");
  const client = new LanguageClient(
    "ulpscope",
    "Ulpscope Language Server",
    { module: join(dist, "server.js"), transport: TransportKind.stdio },
    {
      // Not the old versions that a diff shows, whose problems would be listed twice.
      documentSelector: ["python", "json", "jsonc", "yaml"].flatMap((language) => [
        { language, scheme: "file" },
        { language, scheme: "untitled" },
      ]),
      synchronize: { configurationSection: "ulpscope", fileEvents: watcher },
      initializationOptions: (): InitializationOptions => ({
        isExtension: true,
        settings: vscode.workspace.getConfiguration().get("ulpscope"),
      }),
    },
  );

  let sent: string | undefined;
  const sendRun = () => {
    const processes = focus.shown?.run.processes ?? [];
    const revision = `${focus.shown?.run.key} ${revisionOf(processes)}`;
    if (revision === sent || !client.isRunning()) return;
    sent = revision;
    const marks = marksOf(processes, (process) => focus.layersOf(process));
    // The client reports its own failures, and restarts a server that died.
    client.sendNotification(SHOW_RUN, marks).catch(() => {});
  };
  const subscriptions = [
    watcher,
    focus.onDidChange(sendRun),
    client.onDidChangeState(() => {
      sent = undefined;
      // The state changes just before the server hears that the handshake is over.
      setTimeout(sendRun);
    }),
  ];
  client.start().catch(() => {});
  return vscode.Disposable.from(...subscriptions, {
    dispose: () => client.dispose().catch(() => {}),
  });
}
