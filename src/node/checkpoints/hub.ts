import { createRequire } from "node:module";
import type { SafetensorsParseFromRepo } from "@huggingface/hub";
import type { TensorEntry } from "../../checkpoint/checkpoint";
import { SAFETENSORS_DTYPES } from "../../checkpoint/safetensors";
import { asFailure, Failure } from "../../failure";
import { byteLength } from "../../numeric/tensor";
import type { Location } from "../tensors/location";
import { HubClient } from "./hub-client";
import type * as Hub from "./hub-library";

/** As in huggingface_hub, only the Hub's own refs may have a bare slash. A branch writes it as %2F. */
const ADDRESS =
  /^hf:\/\/([\w.-]+(?:\/[\w.-]+)?)(?:@(refs\/(?:pr\/\d+|convert\/[\w.-]+)|[^/]+))?(?:\/(.+))?$/;
/** Asked for by name, which saves a request and works on mirrors that serve only downloads. */
const USUAL_FILES = ["model.safetensors", "model.safetensors.index.json"];

/** A path as it is. Only an `hf://` address goes to the network. */
export async function locate(address: string, signal?: AbortSignal): Promise<Location> {
  return address.startsWith("hf://")
    ? listHubModel(address.replace(/\/$/, ""), signal)
    : { path: address };
}

/** Fetches the headers of `hf://org/model[@revision][/file]`, and none of its values. */
async function listHubModel(address: string, signal?: AbortSignal): Promise<Location> {
  const [, repo, revision, path] = ADDRESS.exec(address) ?? [];
  if (!repo)
    throw new Failure("usage", `${address} is not of the form hf://org/model[@revision][/file].`);
  const client = new HubClient(signal);
  const model = { repo, revision: revision?.replace(/%2F/gi, "/") };
  const parsed = await fetchHeaders(client, model, path ? [path] : USUAL_FILES).catch(
    (error: unknown) => {
      throw explain(client, address, error);
    },
  );

  const headers = parsed.sharded ? Object.values(parsed.headers) : [parsed.header];
  const tensors = headers.flatMap(({ __metadata__, ...entries }) =>
    Object.entries(entries).map(([name, { dtype: tag, shape }]): TensorEntry => {
      const dtype = SAFETENSORS_DTYPES.get(tag);
      if (!dtype)
        throw new Failure("unknown-dtype", `${address} holds the dtype "${tag}". Update Ulpscope.`);
      const absent = "only its header was fetched from the Hub";
      return { name, dtype: dtype.name, shape, bytes: byteLength({ dtype, shape }), absent };
    }),
  );
  const listing = {
    name: address,
    format: "Hub safetensors",
    size: tensors.reduce((sum, { bytes }) => sum + bytes, 0),
    metadata: Object.entries(headers[0]?.__metadata__ ?? {}).map(
      ([key, value]): [string, string] => [key, String(value)],
    ),
    tensors,
  };
  return { name: address, listing, channel: "" };
}

/** From the first of `paths` that exists. */
async function fetchHeaders(
  client: HubClient,
  model: { repo: string; revision?: string },
  [path, ...others]: string[],
): Promise<SafetensorsParseFromRepo> {
  const { parseSafetensorsMetadata }: typeof Hub = createRequire(__filename)("./hub.js");
  try {
    return await parseSafetensorsMetadata({
      ...model,
      path,
      hubUrl: client.url,
      fetch: client.fetch,
    });
  } catch (error) {
    if (others.length === 0 || !isMissing(error)) throw error;
    return fetchHeaders(client, model, others);
  }
}

/** The Hub answers for a private model as for one that does not exist. */
function isMissing(error: unknown): boolean {
  const { statusCode = 0 } = error as { statusCode?: number };
  return (
    [401, 403, 404].includes(statusCode) ||
    /does not seem to contain|not exist|Failed to parse file .*: failed to fetch/.test(
      asFailure(error).message,
    )
  );
}

function explain(client: HubClient, address: string, error: unknown): Failure {
  if (client.rateLimit) return client.rateLimit;
  const { message } = asFailure(error);
  if (isMissing(error)) {
    return new Failure(
      "not-found",
      `The Hub shows no safetensors weights at ${address}. Check the address. ${accessAdvice(client)}`,
    );
  }
  return new Failure(
    "hub-unavailable",
    `Cannot list ${address}: ${message}. Check the network and HF_ENDPOINT, or download the model and open its folder.`,
  );
}

function accessAdvice({ token, isTokenRefused }: HubClient): string {
  if (!token) return "For a private or gated model, run `hf auth login` or set HF_TOKEN.";
  return isTokenRefused
    ? `The Hub refused the token in ${token.source}: for a private or gated model, renew it with \`hf auth login\`.`
    : `If the model is private or gated, the token in ${token.source} has no access to it.`;
}
