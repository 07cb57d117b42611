import { createRequire } from "node:module";
import type { SafetensorsParseFromRepo } from "@huggingface/hub";
import type { TensorEntry } from "../../checkpoint/checkpoint";
import { SAFETENSORS_DTYPES } from "../../checkpoint/safetensors";
import { asFailure, Failure } from "../../failure";
import { byteLength } from "../../numeric/tensor";
import type { Location } from "../tensors/location";
import type * as Hub from "./hub-library";

const ADDRESS = /^hf:\/\/([\w.-]+(?:\/[\w.-]+)?)(?:@([^/]+))?(?:\/(.+))?$/;
/** Asked for by name, which saves a request and works on mirrors that serve only downloads. */
const USUAL_FILES = ["model.safetensors", "model.safetensors.index.json"];
const TIMEOUT_MS = 30_000;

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
  const parsed = await fetchHeaders(repo, revision, path ? [path] : USUAL_FILES, signal).catch(
    (error: unknown) => {
      throw explain(address, error);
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
  repo: string,
  revision: string | undefined,
  [path, ...others]: string[],
  signal?: AbortSignal,
): Promise<SafetensorsParseFromRepo> {
  const { parseSafetensorsMetadata }: typeof Hub = createRequire(__filename)("./hub.js");
  const deadline = () =>
    AbortSignal.any([AbortSignal.timeout(TIMEOUT_MS), ...(signal ? [signal] : [])]);
  try {
    return await parseSafetensorsMetadata({
      repo,
      revision,
      path,
      hubUrl: process.env.HF_ENDPOINT?.replace(/\/$/, "") || undefined,
      accessToken: process.env.HF_TOKEN || undefined,
      fetch: async (url, init) => withEtag(await fetch(url, { ...init, signal: deadline() })),
    });
  } catch (error) {
    if (others.length === 0 || !isMissing(error)) throw error;
    return fetchHeaders(repo, revision, others, signal);
  }
}

/** The library insists on an ETag, which listing has no use for and which some mirrors drop. */
function withEtag(response: Response): Response {
  if (!response.ok || response.headers.has("etag")) return response;
  const headers = new Headers(response.headers);
  headers.set("etag", '""');
  return new Response(response.body, { status: response.status, headers });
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

function explain(address: string, error: unknown): Failure {
  const { message } = asFailure(error);
  if (isMissing(error)) {
    return new Failure(
      "not-found",
      `The Hub shows no safetensors weights at ${address}. Check the name, and for a private or gated model set HF_TOKEN.`,
    );
  }
  return new Failure(
    "hub-unavailable",
    `Cannot list ${address}: ${message}. Check the network and HF_ENDPOINT, or download the model and open its folder.`,
  );
}
