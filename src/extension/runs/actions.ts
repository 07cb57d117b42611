// The commands that find, choose and control runs.
import { dirname } from "node:path";
import * as vscode from "vscode";
import { DETACH_REQUEST } from "../../debug/configuration";
import { asFailure, Failure } from "../../failure";
import { parseUrl } from "../../node/run/address";
import { RunFolder } from "../../node/run/folder";
import { RemoteRun } from "../../node/run/remote";
import { type RunSource, statusOfRun } from "../../node/run/source";
import { runSummary, runTitle } from "../../node/run/title";
import { RECORD_SUFFIX } from "../../protocol/events";
import { pickSave } from "../checkpoints/saves";
import { registerCommands, showSidebar } from "../commands";
import type { DebugSessions } from "../debugging/sessions";
import type { Tokens } from "../debugging/tokens";
import { iconFreeText } from "../text";
import type { RunCatalog } from "./catalog";
import type { RunDiscovery } from "./discovery";
import type { Focus } from "./focus";
import { openCheckpoint } from "./navigation";

/** What the overview and a row of the Runs view pass. From the palette there is none. */
export interface RunArgument {
  run?: RunSource;
}

export function registerRunActions(
  catalog: RunCatalog,
  discovery: RunDiscovery,
  sessions: DebugSessions,
  focus: Focus,
): vscode.Disposable[] {
  const sessionOf = (row?: RunArgument) => {
    const run = row?.run ?? focus.shown?.run;
    const session = run && sessions.of(run);
    if (!session) throw new Failure("not-attached", "Attach to the run first.");
    return session;
  };
  const show = async (run: RunSource) => {
    await catalog.refresh(run);
    focus.pick(run);
    await showSidebar();
  };

  return registerCommands({
    async attach(row?: RunArgument) {
      const run = row?.run ?? (await pickRunToAttach(catalog));
      if (run) await sessions.attach(run);
    },
    async attachByAddress() {
      const run = await askForAddress(sessions.tokens);
      if (run) await Promise.all([show(catalog.add(run)), sessions.attach(run)]);
    },
    async openRunFolder(uri?: vscode.Uri) {
      const path = (uri instanceof vscode.Uri ? uri : await askForFolder())?.fsPath;
      if (!path) return;
      const run = await RunFolder.read(path.endsWith(RECORD_SUFFIX) ? dirname(path) : path);
      await discovery.remember(run.key);
      await show(catalog.get(run.key) ?? catalog.add(run));
    },
    async showRun(row?: RunArgument) {
      if (catalog.runs.length === 0) {
        throw new Failure("no-run", "There is no run yet. Start one, or use Open Run Folder.");
      }
      const run = row?.run ?? (await pickRun(catalog.runs, "Run to show"));
      const unreadable = run?.processes.length === 0 && run.problems[0];
      if (unreadable) throw new Failure(unreadable.code, unreadable.message);
      if (row?.run) focus.pick(row.run);
      else if (run) await show(run);
    },
    followNewest: () => focus.pick(undefined),
    async refresh() {
      await discovery.search();
      await Promise.all(catalog.runs.map((run) => catalog.refresh(run)));
    },
    // The adapter acts on every rank, whichever thread is named.
    pause: (row?: RunArgument) => sessionOf(row).customRequest("pause", { threadId: 1 }),
    continue: (row?: RunArgument) => sessionOf(row).customRequest("continue", { threadId: 1 }),
    detach: (row?: RunArgument) => sessionOf(row).customRequest(DETACH_REQUEST),
    async openCheckpoint(path?: string) {
      const chosen = typeof path === "string" ? path : await pickSave(focus.shown?.run);
      if (chosen) await openCheckpoint(chosen, focus.shown?.run);
    },
  });
}

async function pickRunToAttach({ runs }: RunCatalog): Promise<RunSource | undefined> {
  const live = runs.filter((run) => !["finished", "killed"].includes(statusOfRun(run)));
  if (live.length === 0) {
    throw new Failure(
      "no-live-run",
      "No trainer is running in this workspace. Start one with `python -m ulpscope train.py`, or use Ulpscope: Attach by Address.",
    );
  }
  return live.length === 1 ? live[0] : pickRun(live, "Run to attach to");
}

async function pickRun(runs: RunSource[], placeHolder: string): Promise<RunSource | undefined> {
  const items = runs.map((run) => ({
    label: iconFreeText(runTitle(run)),
    description: runSummary(run),
    detail: iconFreeText(vscode.workspace.asRelativePath(run.key)),
    run,
  }));
  // Most are called train.py, and differ only in their folder.
  return (await vscode.window.showQuickPick(items, { placeHolder, matchOnDetail: true }))?.run;
}

async function askForFolder(): Promise<vscode.Uri | undefined> {
  const options = { title: "Open Run Folder", canSelectFolders: true, canSelectFiles: false };
  return (await vscode.window.showOpenDialog(options))?.[0];
}

async function askForAddress(tokens: Tokens): Promise<RemoteRun | undefined> {
  const url = await vscode.window.showInputBox({
    title: "Attach by Address",
    ignoreFocusOut: true,
    prompt: "The url from the run's endpoint file, or the port that you forwarded it to",
    placeHolder: "ws://127.0.0.1:41234",
    validateInput: whyNotAnAddress,
  });
  if (!url) return undefined;
  const address = await tokens.complete(url);
  if (!address) return undefined;
  return vscode.window.withProgress({ location: { viewId: "ulpscope.overview" } }, () =>
    RemoteRun.connect(address),
  );
}

function whyNotAnAddress(text: string): string | undefined {
  try {
    if (text) parseUrl(text);
    return undefined;
  } catch (error) {
    return asFailure(error).message;
  }
}
