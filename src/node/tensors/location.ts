import { dirname, resolve } from "node:path";
import type { Checkpoint, Listing } from "../../checkpoint/checkpoint";
import { openCheckpoint, openFolder } from "../../checkpoint/open";
import { openRemote } from "../../checkpoint/remote";
import { memorySource } from "../../checkpoint/source";
import { withDisk } from "./files";
import { fetchRange } from "./range-channel";

/** Where a checkpoint is. It is plain data, and so can go to a worker. */
export type Location =
  /** A file or a folder. */
  | { path: string }
  /** A live layer's capture. */
  | { name: string; bytes: Uint8Array }
  /** A trainer's memory, whose values `serveRanges` hands out on `channel`; or the Hub, with none. */
  | { name: string; listing: Listing; channel: string };

export function withCheckpoint<Result>(
  location: Location,
  use: (checkpoint: Checkpoint) => Result,
): Result {
  if ("bytes" in location) return use(openCheckpoint(memorySource(location.name, location.bytes)));
  if ("listing" in location) {
    return use(openRemote(location.listing, (...range) => fetchRange(location.channel, ...range)));
  }
  return withDisk((disk) => {
    const found = disk.open(location.path);
    if ("files" in found) return use(openFolder(found));
    return use(openCheckpoint(found, disk.folder(dirname(resolve(location.path)))));
  });
}
