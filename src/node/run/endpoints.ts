import { readdir, readFile } from "node:fs/promises";
import { hostname } from "node:os";
import { basename, join } from "node:path";
import * as v from "valibot";
import { asFailure, Failure } from "../../failure";
import { ENDPOINT_SUFFIX, type Endpoint, EndpointSchema } from "../../protocol/wire";
import { parseJson } from "../../run/record";
import { isLoopback, parseUrl } from "./address";
import { ProbeClient } from "./client";

/** The paths of the endpoint files in a run folder. None if the folder is not there yet. */
export async function endpointFiles(folder: string): Promise<string[]> {
  const names = await readdir(folder).catch(() => []);
  return names.filter((name) => name.endsWith(ENDPOINT_SUFFIX)).map((name) => join(folder, name));
}

export async function readEndpoint(path: string): Promise<Endpoint> {
  const text = await readFile(path, "utf8").catch(({ code }: NodeJS.ErrnoException) => {
    throw new Failure(
      "endpoint-unreadable",
      code === "ENOENT"
        ? `${basename(path)} is gone, so its trainer has ended or is not listening.`
        : `Could not read ${path} (${code}). Only the user who started the trainer can attach to it.`,
    );
  });
  // The parsers' own messages would quote the token.
  const parsed = v.safeParse(EndpointSchema, parseJson(text.trim()));
  if (!parsed.success) {
    throw new Failure(
      "endpoint-unreadable",
      `${path} is damaged, or comes from a newer probe. Update Ulpscope, or attach by address.`,
    );
  }
  return parsed.output;
}

/** Anyone can commit an endpoint file to a repository, so one leads only to this machine. */
export async function connectToEndpoint(
  endpoint: Endpoint,
  timeoutMs?: number,
): Promise<ProbeClient> {
  const url = parseUrl(endpoint.url);
  if (!isLoopback(url)) {
    throw new Failure(
      "not-loopback",
      `The run's endpoint file points to ${url.host}, and Ulpscope follows such a file only to this machine. If you trust that host, attach by address.`,
    );
  }
  return ProbeClient.connect(endpoint, timeoutMs).catch((error: unknown) => {
    if (asFailure(error).code !== "unreachable") throw error;
    throw new Failure(
      "unreachable",
      endpoint.host === hostname()
        ? `Nothing listens at ${url.host}: the trainer (pid ${endpoint.pid}) is no longer running, and left its endpoint file behind. Its record can still be read.`
        : `Nothing listens at ${url.host} on this machine, because the trainer runs on ${endpoint.host}. Forward the port with \`ssh -L ${url.port}:${url.host} ${endpoint.host}\` and attach again.`,
    );
  });
}
