import type { ProcessState } from "../../run/process";
import type { Problem } from "../../run/record";
import type { Status } from "../../run/run";
import type { ProbeClient } from "./client";
import type { RunFolder } from "./folder";
import type { RunSource } from "./source";

/** A run whose folder has since been used for another. That folder keeps it up to date. */
export class EarlierRun implements RunSource {
  readonly key: string;
  readonly folder: string;
  readonly attachTo: { runDir: string; run: number };
  processes: ProcessState[] = [];

  /** `number` counts the folder's runs from 1. */
  constructor(
    private readonly source: RunFolder,
    readonly number: number,
  ) {
    this.folder = source.key;
    this.key = `${source.key} (run ${number})`;
    this.attachTo = { runDir: source.key, run: number };
  }

  get problems(): Problem[] {
    return this.source.problemsOf(this.processes);
  }

  statusOf(process: ProcessState): Status {
    return this.source.statusOf(process);
  }

  refresh(): Promise<boolean> {
    return this.source.refresh();
  }

  connect(process: ProcessState): Promise<ProbeClient> {
    return this.source.connect(process);
  }

  dispose(): void {}
}
