import { createHash } from "node:crypto";
import { readFile } from "node:fs/promises";

/** As a `sources` event has it. A checkout with Windows line endings is the same source. */
export function sourceHash(bytes: Buffer): string {
  const text = bytes.toString("latin1").replaceAll("\r\n", "\n");
  return createHash("sha256").update(text, "latin1").digest("hex");
}

/** Without a hash, the probe found the file already edited. One that is not here has not changed. */
export async function hasChanged(path: string, sha256: string | undefined): Promise<boolean> {
  const bytes = await readFile(path).catch(() => undefined);
  return bytes !== undefined && sourceHash(bytes) !== sha256;
}
