import { open } from "node:fs/promises";
import { StringDecoder } from "node:string_decoder";

const CHUNK_BYTES = 2 ** 20;

/** Reads a UTF-8 file as it grows. One `read` at a time. */
export class FileTail {
  private readonly decoder = new StringDecoder("utf8");

  constructor(
    readonly path: string,
    private offset = 0,
  ) {}

  /**
   * Passes on what was appended since the last call. Resolves to "shrunk", having read nothing, if
   * the file was cut or replaced by a shorter one.
   */
  async read(onText: (text: string) => void): Promise<"grown" | "same" | "shrunk"> {
    // NFS shows another host's writes only to those who open the file afresh, and no watcher fires.
    const file = await open(this.path, "r");
    try {
      const { size } = await file.stat();
      if (size <= this.offset) return size < this.offset ? "shrunk" : "same";
      const buffer = Buffer.allocUnsafe(Math.min(CHUNK_BYTES, size - this.offset));
      while (this.offset < size) {
        const { bytesRead } = await file.read(buffer, 0, buffer.length, this.offset);
        if (bytesRead === 0) break;
        this.offset += bytesRead;
        onText(this.decoder.write(buffer.subarray(0, bytesRead)));
      }
      return "grown";
    } finally {
      await file.close();
    }
  }
}
