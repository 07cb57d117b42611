// Remembers the trainers that this window launched, so that a reload can attach to them again.
import * as vscode from "vscode";
import type { Launched } from "../../debug/host";
import { runTitle } from "../../node/run/title";
import { isRunning } from "../../run/run";
import type { RunCatalog } from "../runs/catalog";
import { copyOfLaunch, startFromSidebar } from "./start";

const KEY = "launchedRuns";

interface Remembered extends Launched {
  /** The URI of the workspace folder that the launch belongs to. */
  folder?: string;
}

export class LaunchedRuns {
  /** The processes that the window had launched before it was loaded. */
  readonly earlier: ReadonlySet<string>;
  /** By process. Each is given out once, so that a Restart of its session starts a new trainer. */
  private readonly unclaimed = new Map<string, Launched>();

  constructor(
    private readonly state: vscode.Memento,
    private readonly secrets: vscode.SecretStorage,
  ) {
    this.earlier = new Set(this.all.map(({ process }) => process));
  }

  async remember(launched: Launched, session: vscode.DebugSession): Promise<void> {
    const folder = session.workspaceFolder?.uri.toString();
    await this.state.update(KEY, [...this.without(launched), { ...launched, folder }]);
    // Its variables are filled in, and may be tokens.
    await this.secrets.store(secretKey(launched), JSON.stringify(session.configuration));
  }

  async forget(launched: Launched): Promise<void> {
    await this.state.update(KEY, this.without(launched));
    await this.secrets.delete(secretKey(launched));
  }

  /** The trainer that a launch session is to take over, in place of starting one. */
  claim({ reattach }: vscode.DebugConfiguration): Launched | undefined {
    const launched = this.unclaimed.get(reattach);
    this.unclaimed.delete(reattach);
    return launched;
  }

  /** Each comes back as the launch that it was, so that Stop and Restart do as they did. */
  async reattach(catalog: RunCatalog): Promise<void> {
    for (const { folder, ...launched } of vscode.workspace.isTrusted ? this.all : []) {
      const kept = await this.secrets.get(secretKey(launched));
      // It is remembered again once the session has started.
      await this.forget(launched);
      const run = catalog.addFolder(launched.runDir);
      await catalog.refresh(run);
      // By now, another job may be using the folder.
      const process = run.processes.find(({ id }) => id === launched.process);
      if (!process || !isRunning(run.statusOf(process))) continue;

      const workspace = vscode.workspace.workspaceFolders?.find(({ uri }) => `${uri}` === folder);
      if (kept) {
        this.unclaimed.set(launched.process, launched);
        const launch = { ...copyOfLaunch(JSON.parse(kept)), preLaunchTask: undefined };
        await startFromSidebar({ ...launch, reattach: launched.process }, workspace);
      } else {
        // Without a keyring, secrets do not outlast the window.
        const { runDir } = launched;
        await startFromSidebar({ request: "attach", name: runTitle(run), runDir }, workspace);
      }
    }
  }

  private get all(): Remembered[] {
    return this.state.get<Remembered[]>(KEY, []);
  }

  private without({ process }: Launched): Remembered[] {
    return this.all.filter((it) => it.process !== process);
  }
}

function secretKey({ process }: Launched): string {
  return `launch ${process}`;
}
