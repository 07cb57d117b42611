import type { Checkpoint } from "../../checkpoint/checkpoint";
import { openCheckpoint } from "../../checkpoint/open";
import { memorySource } from "../../checkpoint/source";
import { withFileSource } from "./files";

/** Where a checkpoint is: on disk, or in memory as a live layer's is. */
export type Location = { path: string } | { name: string; bytes: Uint8Array };

export function withCheckpoint<Result>(
  location: Location,
  use: (checkpoint: Checkpoint) => Result,
) {
  return "path" in location
    ? withFileSource(location.path, (source) => use(openCheckpoint(source)))
    : use(openCheckpoint(memorySource(location.name, location.bytes)));
}
