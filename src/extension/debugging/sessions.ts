import * as vscode from "vscode";
import { DEBUG_TYPE } from "../../debug/configuration";
import type { Launched, SessionHost } from "../../debug/host";
import { addressKey } from "../../node/run/address";
import type { RunSource } from "../../node/run/source";
import { runTitle } from "../../node/run/title";
import type { LaunchedRuns } from "./launched-runs";
import { startFromSidebar } from "./start";
import { Tokens } from "./tokens";

/** Which runs this window is debugging. */
export class DebugSessions implements vscode.Disposable {
  private readonly started = new vscode.EventEmitter<vscode.DebugConfiguration>();
  private readonly ended = new vscode.EventEmitter<void>();
  private readonly stopEnded = new vscode.EventEmitter<vscode.DebugSession>();
  /** Fires with the session's configuration, in which a launch has its `runDir` filled in. */
  readonly onDidStart = this.started.event;
  readonly onDidEnd = this.ended.event;
  readonly onDidEndStop = this.stopEnded.event;

  /** The key of each session's run. */
  private readonly runKeys = new Map<vscode.DebugSession, string>();
  private readonly attaching = new Set<string>();
  private readonly subscriptions = [
    this.started,
    this.ended,
    this.stopEnded,
    vscode.debug.onDidStartDebugSession((session) => {
      const { request, record, run } = session.configuration;
      // Reading a record is not being attached to its run.
      const isAttach = request === "attach" && !record && run === undefined;
      if (session.type === DEBUG_TYPE && isAttach) this.begin(session, session.configuration);
    }),
    vscode.debug.onDidTerminateDebugSession((session) => {
      this.stopEnded.fire(session);
      if (this.runKeys.delete(session)) this.ended.fire();
    }),
  ];

  readonly tokens: Tokens;

  constructor(
    secrets: vscode.SecretStorage,
    private readonly launchedRuns: LaunchedRuns,
  ) {
    this.tokens = new Tokens(secrets);
  }

  /** The adapter chooses a launch's folder, as VS Code's Restart reuses the configuration. */
  hostFor(session: vscode.DebugSession): Omit<SessionHost, "failed"> {
    let trainer: Launched | undefined;
    return {
      reattachTo: this.launchedRuns.claim(session.configuration),
      launching: (runDir) => this.begin(session, { ...session.configuration, runDir }),
      launched: (it) => {
        trainer = it;
        void this.launchedRuns.remember(it, session);
      },
      released: () => trainer && void this.launchedRuns.forget(trainer),
      stopEnded: () => this.stopEnded.fire(session),
    };
  }

  isDebugging(program: string): boolean {
    return [...this.runKeys.keys()].some(({ configuration }) => configuration.program === program);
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

  private begin(session: vscode.DebugSession, configuration: vscode.DebugConfiguration): void {
    const { runDir, url } = configuration;
    this.runKeys.set(session, runDir ? vscode.Uri.file(runDir).fsPath : addressKey(url));
    this.started.fire(configuration);
  }
}
