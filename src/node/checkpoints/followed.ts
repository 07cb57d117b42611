import { join, relative } from "node:path";
import { MovedFiles } from "./moved-files";
import { type FoundFile, fileAt } from "./nearby-files";
import { isSettled, type Stamp, stampOf } from "./stamp";

/** Since `mark` was last called. "changed" has settled, and covers a move too. */
export type Change = "same" | "writing" | "changed" | "gone";

/** A checkpoint that a page shows. It is followed when it is rewritten, moved or deleted. */
export class Followed {
  /** Where it is now, or was last seen. */
  path: string;
  stamp?: Stamp;
  private marked?: string;
  /** Its largest file, by which it is known after a move. */
  private witness?: FoundFile;
  private readonly moved = new MovedFiles();

  /** `folders` are places to search, other than near `original`. */
  constructor(
    readonly original: string,
    private readonly folders: readonly string[] = [],
  ) {
    this.path = original;
  }

  /** Call it before reading, so that a change during the reading counts as one. */
  async mark(): Promise<void> {
    await this.update();
    this.marked = this.version;
  }

  async look(): Promise<Change> {
    await this.update();
    if (!this.stamp) {
      // Its page has dropped what it showed, and must read it again even if it comes back unchanged.
      this.marked = undefined;
      return "gone";
    }
    if (this.version === this.marked) return "same";
    return isSettled(this.stamp) ? "changed" : "writing";
  }

  private get version(): string {
    return `${this.path} ${this.stamp?.key}`;
  }

  /** Its own name comes first: a script may move the last save aside, and then write the next. */
  private async update(): Promise<void> {
    const isThere = (await this.isAt(this.original)) || (await this.isAt(this.path));
    if (isThere) return;
    const path = await this.search();
    if (path === undefined || !(await this.isAt(path))) this.stamp = undefined;
  }

  private async isAt(path: string): Promise<boolean> {
    const stamp = await stampOf(path);
    if (!stamp) return false;
    const isNew = `${path} ${stamp.key}` !== this.version;
    if (isNew) this.witness = stamp.largest === undefined ? undefined : await fileAt(stamp.largest);
    [this.path, this.stamp] = [path, stamp];
    return true;
  }

  private async search(): Promise<string | undefined> {
    const { witness } = this;
    if (!witness) return undefined;
    const lost = {
      key: witness.path,
      path: witness.path,
      time: witness.modified,
      identity: witness,
    };
    const found = new Map<string, FoundFile>();
    await this.moved.find([lost], this.folders, found);
    const file = found.get(lost.key);
    return file && join(file.path, relative(witness.path, this.path));
  }
}
