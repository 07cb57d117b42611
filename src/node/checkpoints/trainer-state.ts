import * as v from "valibot";
import { dtypeNamed } from "../../checkpoint/dtype-names";
import { IN_MEMORY_FORMAT } from "../../checkpoint/remote";
import { byteLength } from "../../numeric/tensor";
import { StateListingSchema } from "../../protocol/wire";
import type { ProbeClient } from "../run/client";
import type { Location } from "../tensors/location";
import { serveRanges } from "../tensors/range-channel";

export interface TrainerState {
  location: Location;
  /** The first and last step at which values were read since the last call, if any were. */
  takeSteps(): [first: number, last: number] | undefined;
  close(): void;
}

/** Lists the trainer's tensors now, and fetches ranges of them as workers ask. Closes `client`. */
export async function openTrainerState(
  client: ProbeClient,
  name: string,
  signal?: AbortSignal,
): Promise<TrainerState> {
  const listing = await list(client, name, signal).catch((error: unknown) => {
    client.close();
    throw error;
  });
  let steps: [number, number] | undefined;
  const server = serveRanges(async (tensor, offset, length) => {
    const { result, data } = await client.download("stateBytes", { tensor, offset, length });
    steps = [steps?.[0] ?? result.step, result.step];
    return data;
  });
  return {
    location: { name, listing, channel: server.channel },
    takeSteps() {
      const taken = steps;
      steps = undefined;
      return taken;
    },
    close() {
      client.close();
      server.close();
    },
  };
}

async function list(client: ProbeClient, name: string, signal?: AbortSignal) {
  const { result, data } = await client.download("state", {}, signal);
  const listed = v.parse(StateListingSchema, JSON.parse(new TextDecoder().decode(data)));
  const tensors = listed.tensors.map((entry) => ({
    ...entry,
    bytes: byteLength({ dtype: dtypeNamed(entry.dtype, name), shape: entry.shape }),
  }));
  const metadata: [string, string][] = [["step", String(result.step)]];
  const size = tensors.reduce((sum, { bytes }) => sum + bytes, 0);
  return { name, format: IN_MEMORY_FORMAT, size, metadata, tensors };
}
