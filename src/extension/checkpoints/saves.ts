// The checkpoints that a run saved, as this window finds them.
import * as vscode from "vscode";
import { SourceFiles } from "../../debug/source-files";
import { Failure } from "../../failure";
import { Followed } from "../../node/checkpoints/followed";
import { RunSaves, type Saved, type SavedCheckpoint } from "../../node/checkpoints/run-saves";
import type { RunSource } from "../../node/run/source";
import { fileName } from "../../run/describe";
import { configuredMappings } from "../runs/path-mappings";
import { iconFreeText } from "../text";

const workspaceFolders = () => (vscode.workspace.workspaceFolders ?? []).map((it) => it.uri.fsPath);

export const follow = (path: string) => new Followed(path, workspaceFolders());

export function savesOf({ processes }: RunSource) {
  return processes.flatMap((it) => it.checkpoints.filter(({ action }) => action === "save"));
}

/** `saves` remembers earlier searches. A new one searches at once. */
export function locateSaves(
  run: RunSource,
  saves = new RunSaves(),
  watched: readonly string[] = [],
): Promise<Saved> {
  const files = mappedFiles();
  const local = savesOf(run).map((save) => ({ ...save, path: files.toLocal(save.path) }));
  const started = run.processes.flatMap(({ start }) => (start ? files.toLocal(start.cwd) : []));
  return saves.locate(local, [...new Set([...watched, ...started, ...workspaceFolders()])]);
}

/** Where what the run saved as `path` is now. Asks if several were, and is undefined on Escape. */
export async function whereSaveIs(run: RunSource, path: string): Promise<string | undefined> {
  const local = mappedFiles().toLocal(path);
  const { checkpoints } = await locateSaves(run);
  const saved = checkpoints.filter(({ savedAs }) => savedAs.includes(local));
  return saved.length > 1 ? pickAmong(saved) : (saved[0]?.path ?? path);
}

export async function pickSave(run: RunSource | undefined): Promise<string | undefined> {
  const { checkpoints = [], missing = 0 } = run ? await locateSaves(run) : {};
  if (checkpoints.length > 0) return pickAmong(checkpoints);
  throw new Failure(
    "no-checkpoint",
    missing > 0
      ? "This run's checkpoints are not here. They were deleted, or the run was on another machine: then set ulpscope.pathMappings."
      : "This run has saved no checkpoint.",
  );
}

async function pickAmong(checkpoints: SavedCheckpoint[]): Promise<string | undefined> {
  const items = checkpoints.toReversed().map(({ path, step }) => ({
    label: iconFreeText(fileName(path)),
    description: `step ${step}`,
    path,
  }));
  return (await vscode.window.showQuickPick(items, { placeHolder: "Checkpoint to open" }))?.path;
}

function mappedFiles(): SourceFiles {
  const files = new SourceFiles(() => {});
  files.mappings = configuredMappings();
  return files;
}
