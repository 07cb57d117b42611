import { existsSync } from "node:fs";
import { join, relative, sep } from "node:path";
import { hasChanged } from "../node/run/source-hash";
import type { ProcessState } from "../run/process";

export interface PathMapping {
  localRoot: string;
  remoteRoot: string;
}

/** The trainer's source files, and this machine's copies of them. */
export class SourceFiles {
  mappings: readonly PathMapping[] = [];
  private readonly warned = new Set<string>();

  constructor(private readonly warn: (message: string) => void) {}

  /** The longest root that fits wins. The trainer may run on another operating system. */
  toLocal(remote: string): string {
    const parts = remote.split(/[\\/]/);
    const [best] = this.mappings
      .map(({ localRoot, remoteRoot }) => ({ localRoot, root: trimmed(remoteRoot).split(/[\\/]/) }))
      .filter(({ root }) => root.every((part, index) => part === parts[index]))
      .sort((a, b) => b.root.length - a.root.length);
    return best ? join(best.localRoot, ...parts.slice(best.root.length)) : remote;
  }

  toRemote(local: string): string {
    const [best] = this.mappings
      .map(({ localRoot, remoteRoot }) => ({ remoteRoot, rest: relative(localRoot, local) }))
      .filter(({ rest }) => rest.split(sep)[0] !== ".." && !rest.includes(":"))
      .sort((a, b) => a.rest.length - b.rest.length);
    if (!best) return local;
    const separator = best.remoteRoot.includes("\\") ? "\\" : "/";
    return [trimmed(best.remoteRoot), ...best.rest.split(sep)].join(separator);
  }

  isHere(remote: string): boolean {
    return existsSync(this.toLocal(remote));
  }

  hasChanged(remote: string): boolean {
    return this.warned.has(remote);
  }

  /** Warns, once for each file, if it is not what the trainer runs. */
  async compare({ sources }: ProcessState, files: Iterable<string | undefined>): Promise<void> {
    const changed: string[] = [];
    for (const file of new Set(files)) {
      if (!file || !sources.has(file) || this.warned.has(file)) continue;
      if (!(await hasChanged(this.toLocal(file), sources.get(file))) || this.warned.has(file))
        continue;
      this.warned.add(file);
      changed.push(this.toLocal(file));
    }
    if (changed.length === 0) return;
    const more = changed.length > 1 ? ` and ${changed.length - 1} more files have` : " has";
    this.warn(`${changed[0]}${more} changed since the run was launched, so lines may not match.`);
  }
}

function trimmed(root: string): string {
  return root.replace(/[\\/]+$/, "");
}
