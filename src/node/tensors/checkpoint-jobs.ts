import { type Listing, toListing } from "../../checkpoint/checkpoint";
import type { Element } from "../../numeric/dtypes";
import { type Statistics, statistics } from "../../numeric/statistics";
import { byteLength, readElements, stage } from "../../numeric/tensor";
import type { JobContext } from "./job-context";
import { type Location, withCheckpoint } from "./location";

export interface TensorDetails {
  statistics?: Statistics;
  first?: Element[];
}

/** The listing comes first, then each tensor's details in the listing's order. */
export type InspectPart = { listing: Listing } | { details: TensorDetails };

export const checkpointJobs = {
  inspect(
    input: { location: Location; stats: boolean; head?: number },
    { kernels, progress, emit }: JobContext<InspectPart>,
  ) {
    withCheckpoint(input.location, (checkpoint) => {
      emit({ listing: toListing(checkpoint) });
      if (!input.stats && input.head === undefined) return;
      let done = 0;
      for (const tensor of checkpoint.tensors) {
        const from = done;
        done += byteLength(tensor) / checkpoint.size;
        const details = {
          statistics: input.stats
            ? statistics(kernels, tensor, stage(progress, from, done))
            : undefined,
          first: input.head === undefined ? undefined : readElements(tensor, 0, input.head),
        };
        emit({ details });
      }
    });
  },
};
