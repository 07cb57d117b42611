import { type Checkpoint, type Listing, withoutValues } from "./checkpoint";
import { dtypeNamed, unpaired } from "./dtype-names";
import { sortedByName } from "./order";
import { readByBlocks } from "./views/blocks";

/** Large enough that a round trip costs little, and small enough for a trainer to copy out. */
const REMOTE_BLOCK_BYTES = 4 * 2 ** 20;

export const IN_MEMORY_FORMAT = "in memory";

export type FetchRange = (tensor: string, offset: number, length: number) => Uint8Array;

/** A checkpoint that something else listed: a trainer's memory, or the Hub. */
export function openRemote(listing: Listing, fetch: FetchRange): Checkpoint {
  const tensors = listing.tensors.map(({ bytes, absent, ...entry }) => {
    const tensor = { ...entry, dtype: dtypeNamed(entry.dtype, listing.name) };
    if (absent) return unpaired(withoutValues(tensor, absent));
    const readInto = readByBlocks((offset) => {
      const start = offset - (offset % REMOTE_BLOCK_BYTES);
      return {
        start,
        bytes: fetch(entry.name, start, Math.min(REMOTE_BLOCK_BYTES, bytes - start)),
      };
    });
    return unpaired({ ...tensor, readInto });
  });
  return {
    ...listing,
    metadata: new Map(listing.metadata),
    tensors: sortedByName(tensors, ({ name }) => name),
  };
}
