import { asFailure, type Failure } from "../failure";
import type { Address } from "../node/run/address";
import { ProbeClient } from "../node/run/client";
import { connectToEndpoint, endpointFiles, readEndpoint } from "../node/run/endpoints";
import { otherRanks } from "../node/run/other-ranks";

export type Target = { runDir: string } | Address;
type Dial = () => Promise<ProbeClient>;

/** Finds a job's processes, in its folder or through one of them, and calls each new one once. */
export class Dialer {
  private readonly tried = new Set<string>();

  constructor(
    private readonly target: Target,
    private readonly adopt: (client: ProbeClient, redial: Dial) => Promise<void>,
  ) {}

  /** Another job in the same folder is not ours to debug. */
  async ignoreExisting(): Promise<void> {
    for (const key of (await this.processes()).keys()) this.tried.add(key);
  }

  /** Resolves to the reasons for which some could not be reached. */
  async dialNew(): Promise<Failure[]> {
    const fresh = [...(await this.processes())].filter(([key]) => !this.tried.has(key));
    const outcomes = await Promise.allSettled(
      fresh.map(async ([key, dial]) => {
        this.tried.add(key);
        await this.adopt(await dial(), dial);
      }),
    );
    return outcomes.flatMap((it) => (it.status === "rejected" ? asFailure(it.reason) : []));
  }

  private async processes(): Promise<Map<string, Dial>> {
    const { target } = this;
    if ("runDir" in target) {
      const dial = (file: string) => async () => connectToEndpoint(await readEndpoint(file));
      return new Map((await endpointFiles(target.runDir)).map((file) => [file, dial(file)]));
    }
    // The address itself comes alone first, so that its failure is the one that the user sees.
    const addresses =
      this.tried.size === 0 ? [target] : (await otherRanks(target)).filter((it) => it.isLive);
    return new Map(addresses.map((it) => [it.url, () => ProbeClient.connect(it)]));
  }
}
