// One rank's address leads to the others: the probe lists them, and relays a connection to each.
import { once } from "node:events";
import * as v from "valibot";
import { parseJson } from "../../run/record";
import { type Address, parseUrl } from "./address";
import { openSocket } from "./socket";

const TIMEOUT_MS = 10_000;

const AnswerSchema = v.object({
  result: v.object({
    ranks: v.array(
      v.object({ process: v.pipe(v.string(), v.regex(/^[\w-]+$/)), isLive: v.boolean() }),
    ),
  }),
});

export interface RankAddress extends Address {
  process: string;
  /** False where there is only its record: it has ended, or its host has a folder of its own. */
  isLive: boolean;
}

/** The run's other processes, earlier attempts among them. None if the probe cannot say. */
export async function otherRanks({ url, token }: Address): Promise<RankAddress[]> {
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    const socket = await openSocket({ url: below(url, "ranks"), token }, signal);
    try {
      socket.send(JSON.stringify({ jsonrpc: "2.0", id: 1, method: "ranks" }));
      const [answer] = await once(socket, "message", { signal });
      const { ranks } = v.parse(AnswerSchema, parseJson(String(answer))).result;
      return ranks.map((rank) => ({ ...rank, url: below(url, rank.process), token }));
    } finally {
      socket.terminate();
    }
  } catch {
    return [];
  }
}

/** A reverse proxy may serve the probe under a path of its own. */
function below(base: string, name: string): string {
  const url = parseUrl(base);
  url.pathname = `${url.pathname.replace(/\/$/, "")}/${name}`;
  return url.href;
}
