import { mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { Failure } from "../../failure";
import { withCheckpoint } from "../tensors/location";

/** Unpacks the probe's answer to `reproduction`, overwriting nothing. Returns the script's path. */
export async function writeReproduction(folder: string, bytes: Uint8Array): Promise<string> {
  const location = { name: "reproduction", bytes };
  const script = withCheckpoint(location, ({ metadata }) => new Map(metadata).get("script"));
  const path = join(folder, "reproduce.py");
  try {
    await mkdir(folder, { recursive: true });
    await writeFile(path, script ?? "", { flag: "wx" });
    // It may hold batch data.
    await writeFile(join(folder, "tensors.safetensors"), bytes, { flag: "wx", mode: 0o600 });
    return path;
  } catch (error) {
    const { code } = error as NodeJS.ErrnoException;
    const cause = code === "EEXIST" ? "It holds a reproduction already" : code;
    throw new Failure("cannot-export", `Could not write to ${folder} (${cause}). Choose another.`);
  }
}
