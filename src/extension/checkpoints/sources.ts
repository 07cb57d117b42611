// What the checkpoint editor can show.
import * as vscode from "vscode";
import { Failure } from "../../failure";
import { locate } from "../../node/checkpoints/hub";
import { openTrainerState, type TrainerState } from "../../node/checkpoints/trainer-state";
import { runTitle } from "../../node/run/title";
import type { Location } from "../../node/tensors/location";
import type { Shown } from "../runs/focus";

export interface Source {
  title: string;
  /** On disk, where it can be watched. */
  path?: string;
  /** A running trainer's memory. */
  isLive?: boolean;
  /** One tensor of a stopped step, and no checkpoint to resume from. */
  isLoneTensor?: boolean;
  /** Called for each reading, so that a trainer is listed afresh. */
  locate(signal: AbortSignal): Promise<Location>;
  /** What qualifies the values that were read since the last call. */
  note?(): string | undefined;
  dispose?(): void;
}

export function onDisk(path: string): Source {
  return { title: vscode.workspace.asRelativePath(path), path, locate: async () => ({ path }) };
}

/** Other schemes, such as a Git revision's, have a path too, but it names different bytes. */
export function ofDocument(uri: vscode.Uri): Source {
  if (uri.scheme === "file") return onDisk(uri.fsPath);
  const message = `This is a "${uri.scheme}" document, and Ulpscope reads only files on disk. Save a copy, then open that.`;
  return { title: uri.path, locate: () => Promise.reject(new Failure("unsupported", message)) };
}

export function onHub(address: string): Source {
  return { title: address, locate: (signal) => locate(address, signal) };
}

export function inTrainer({ run, process }: Shown): Source {
  const title = `${runTitle(run)} in memory`;
  let state: TrainerState | undefined;
  return {
    title,
    isLive: true,
    async locate(signal) {
      state?.close();
      state = await openTrainerState(await run.connect(process), title, signal);
      return state.location;
    },
    note() {
      const [first, last] = state?.takeSteps() ?? [];
      if (first === undefined) return undefined;
      return first === last
        ? `Read from the trainer before the update of step ${first}.`
        : `Read from the trainer over steps ${first} to ${last}. Pause it to read a single step.`;
    },
    dispose: () => state?.close(),
  };
}

export function checkpointSettings() {
  const settings = vscode.workspace.getConfiguration("ulpscope.checkpoints");
  return {
    dtype: settings.get<string>("dtype") || undefined,
    auditBytes: settings.get<number>("auditUpToMiB", 1024) * 2 ** 20,
  };
}
