import { truncated } from "../failures";
import { type ByteSource, readBytes } from "../source";

const WINDOW_BYTES = 2 ** 16;

/** Reads a source from front to back, through a window, since a pickle does not state its length. */
export class Cursor {
  position = 0;
  private bytes: Uint8Array = new Uint8Array();
  private view = new DataView(this.bytes.buffer);
  private start = 0;

  constructor(readonly source: ByteSource) {}

  uint(width: 1 | 2 | 4 | 8): number {
    const at = this.advance(width);
    if (width === 1) return this.bytes[at] as number;
    if (width === 2) return this.view.getUint16(at, true);
    return width === 4 ? this.view.getUint32(at, true) : Number(this.view.getBigUint64(at, true));
  }

  /** The one big-endian thing in a pickle. */
  float(): number {
    const at = this.advance(8);
    return this.view.getFloat64(at);
  }

  take(length: number): Uint8Array {
    const at = this.advance(length);
    return this.bytes.subarray(at, at + length);
  }

  skip(length: number): void {
    if (this.position + length > this.source.size) {
      throw truncated(this.source, "the rest of what its pickle describes");
    }
    this.position += length;
  }

  /** Up to the next newline, or `limit` characters. */
  line(limit: number): string {
    let text = "";
    for (let code = this.uint(1); code !== 10 && text.length < limit; code = this.uint(1)) {
      text += String.fromCharCode(code);
    }
    return text;
  }

  /** Returns where in the window the bytes are. */
  private advance(length: number): number {
    const from = this.position;
    this.skip(length);
    if (this.position > this.start + this.bytes.length) {
      const wanted = Math.min(Math.max(length, WINDOW_BYTES), this.source.size - from);
      this.bytes = readBytes(this.source, from, wanted);
      this.view = new DataView(this.bytes.buffer);
      this.start = from;
    }
    return from - this.start;
  }
}
