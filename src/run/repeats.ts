// The ranks of a job tell of the same model, sources and comparisons, in lines that differ only in
// their number and time. Those are parsed, checked and held once.
import type { RunEvent } from "../protocol/events";

const HEAD = /^\{"type":"(model|sources|verification)","seq":(\d{1,15}),"time":(\d+(?:\.\d+)?),/;
/** In UTF-16 units. It bounds the memory where every rank says something else. */
const MOST_REMEMBERED = 2 ** 22;

export class Repeats {
  private readonly known = new Map<string, RunEvent>();
  private remembered = 0;

  /** What `parse` makes of `line`. Events that repeat each other share their arrays. */
  parse<Other extends string>(
    line: string,
    parse: (line: string) => RunEvent | Other,
  ): RunEvent | Other {
    const [head, type, seq, time] = HEAD.exec(line) ?? [];
    if (head === undefined) return parse(line);
    const key = `${type} ${line.slice(head.length)}`;
    const known = this.known.get(key);
    if (known) return { ...known, seq: Number(seq), time: Number(time) };

    const event = parse(line);
    if (typeof event !== "string") this.remember(key, event);
    return event;
  }

  private remember(key: string, event: RunEvent): void {
    if (this.remembered > MOST_REMEMBERED) {
      this.known.clear();
      this.remembered = 0;
    }
    this.remembered += key.length;
    this.known.set(key, event);
  }
}
