import { type FileHandle, open } from "node:fs/promises";
import { StringDecoder } from "node:string_decoder";

const CHUNK_BYTES = 2 ** 20;
/** A record that has been thinned says so within this many bytes of its start. */
const HEAD_BYTES = 48;

/** Reads a UTF-8 file as it grows. One `read` at a time. */
export class FileTail {
  private readonly decoder = new StringDecoder("utf8");
  private head = Buffer.alloc(0);

  constructor(
    readonly path: string,
    private offset = 0,
  ) {}

  /**
   * Passes on what was appended since the last call. Resolves to "replaced", having read nothing,
   * if the file is now shorter or begins differently.
   */
  async read(onText: (text: string) => void): Promise<"grown" | "same" | "replaced"> {
    // NFS shows another host's writes only to those who open the file afresh, and no watcher fires.
    const file = await open(this.path, "r");
    try {
      const { size } = await file.stat();
      if (size <= this.offset) return size < this.offset ? "replaced" : "same";
      if (!(await this.hasSameHead(file))) return "replaced";
      const buffer = Buffer.allocUnsafe(Math.min(CHUNK_BYTES, size - this.offset));
      while (this.offset < size) {
        const { bytesRead } = await file.read(buffer, 0, buffer.length, this.offset);
        if (bytesRead === 0) break;
        const bytes = buffer.subarray(0, bytesRead);
        if (this.offset === this.head.length && this.offset < HEAD_BYTES) {
          this.head = Buffer.concat([this.head, bytes.subarray(0, HEAD_BYTES - this.offset)]);
        }
        this.offset += bytesRead;
        onText(this.decoder.write(bytes));
      }
      return "grown";
    } finally {
      await file.close();
    }
  }

  /** Inode numbers would not do: they are used again, and some mounts make them up. */
  private async hasSameHead(file: FileHandle): Promise<boolean> {
    const { length } = this.head;
    if (length === 0) return true;
    const { buffer } = await file.read(Buffer.alloc(length), 0, length, 0);
    return buffer.equals(this.head);
  }
}
