import type { Listing, TensorEntry } from "../../src/checkpoint/checkpoint";
import type { Statistics } from "../../src/numeric/statistics";
import type { ScanState, ToCheckpointPage } from "../../src/protocol/checkpoint-page";
import { shortDtype } from "../../src/protocol/format";

export interface State {
  listing?: Listing;
  /** For the listing's first tensors: as many as have been read. */
  statistics: Statistics[];
  /** The places in the listing of those that hold NaN or Inf. */
  nonFinite: number[];
  scan: ScanState;
}

export const INITIAL_STATE: State = {
  statistics: [],
  nonFinite: [],
  scan: { phase: "scanning", fraction: 0 },
};

export function reduce(state: State, message: ToCheckpointPage): State {
  switch (message.type) {
    case "reset":
      return INITIAL_STATE;
    case "listing":
      return { ...state, listing: message.listing };
    case "scan":
      return { ...state, scan: message.scan };
    case "statistics": {
      const found = message.statistics.flatMap(({ nan, inf }, index) =>
        nan + inf > 0 ? state.statistics.length + index : [],
      );
      return {
        ...state,
        statistics: state.statistics.concat(message.statistics),
        nonFinite: state.nonFinite.concat(found),
      };
    }
  }
}

/** The places of the tensors whose name or dtype holds every word of the query. */
export function matching(tensors: TensorEntry[], query: string, among?: number[]): number[] {
  const places = among ?? [...tensors.keys()];
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (words.length === 0) return places;
  return places.filter((place) => {
    const { name, dtype } = tensors[place] as TensorEntry;
    const text = `${name} ${shortDtype(dtype)}`.toLowerCase();
    // torch's name must match whole, or "float16" would find bfloat16 too.
    return words.every((word) => word === dtype || text.includes(word));
  });
}
