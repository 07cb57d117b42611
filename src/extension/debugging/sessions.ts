import * as vscode from "vscode";
import { DEBUG_TYPE } from "../../debug/configuration";
import { addressKey } from "../../node/run/address";
import type { RunSource } from "../../node/run/source";
import { runTitle } from "../../node/run/title";
import { Tokens } from "./tokens";

/** Which runs this window is debugging. */
export class DebugSessions implements vscode.Disposable {
  private readonly started = new vscode.EventEmitter<vscode.DebugSession>();
  private readonly ended = new vscode.EventEmitter<void>();
  readonly onDidStart = this.started.event;
  readonly onDidEnd = this.ended.event;

  /** The key of each session's run. */
  private readonly runKeys = new Map<vscode.DebugSession, string>();
  private readonly attaching = new Set<string>();
  private readonly subscriptions = [
    this.started,
    this.ended,
    vscode.debug.onDidStartDebugSession((session) => {
      const { runDir, url, record } = session.configuration;
      // Reading a record is not being attached to its run.
      if (session.type !== DEBUG_TYPE || record) return;
      this.runKeys.set(session, runDir ? vscode.Uri.file(runDir).fsPath : addressKey(url));
      this.started.fire(session);
    }),
    vscode.debug.onDidTerminateDebugSession((session) => {
      if (this.runKeys.delete(session)) this.ended.fire();
    }),
  ];

  readonly tokens: Tokens;

  constructor(secrets?: vscode.SecretStorage) {
    this.tokens = new Tokens(secrets);
  }

  of(run: RunSource): vscode.DebugSession | undefined {
    return [...this.runKeys].find(([, key]) => key === run.key)?.[0];
  }

  async attach(run: RunSource): Promise<void> {
    if (this.of(run) || this.attaching.has(run.key)) return;
    this.attaching.add(run.key);
    try {
      await startFromSidebar({ request: "attach", name: runTitle(run), ...run.attachTo });
    } finally {
      this.attaching.delete(run.key);
    }
  }

  dispose(): void {
    vscode.Disposable.from(...this.subscriptions).dispose();
  }
}

/** Starts a session without turning the sidebar to Run and Debug. */
export function startFromSidebar(
  configuration: { request: string; name: string; [field: string]: unknown },
  folder?: vscode.WorkspaceFolder,
): Thenable<boolean> {
  const isAttach = configuration.request === "attach";
  // An attached trainer prints in its own terminal, so the Debug Console has little to say.
  const internalConsoleOptions = isAttach ? "neverOpen" : "openOnSessionStart";
  return vscode.debug.startDebugging(
    folder,
    { type: DEBUG_TYPE, internalConsoleOptions, ...configuration },
    { suppressDebugView: true, suppressSaveBeforeStart: isAttach },
  );
}
