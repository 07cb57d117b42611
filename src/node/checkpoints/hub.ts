import type { TensorEntry } from "../../checkpoint/checkpoint";
import { SAFETENSORS_DTYPES } from "../../checkpoint/safetensors";
import { asFailure, Failure } from "../../failure";
import { byteLength } from "../../numeric/tensor";
import type { Location } from "../tensors/location";

const ADDRESS = /^hf:\/\/([\w.-]+(?:\/[\w.-]+)?)(?:@([^/]+))?(?:\/(.+))?$/;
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
  const { parseSafetensorsMetadata } = await import("@huggingface/hub");
  const parsed = await parseSafetensorsMetadata({
    repo,
    revision,
    path,
    hubUrl: process.env.HF_ENDPOINT?.replace(/\/$/, "") || undefined,
    accessToken: process.env.HF_TOKEN || undefined,
    fetch: (url, init) =>
      fetch(url, {
        ...init,
        signal: AbortSignal.any([AbortSignal.timeout(TIMEOUT_MS), ...(signal ? [signal] : [])]),
      }),
  }).catch((error: unknown) => {
    throw explain(address, error);
  });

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

function explain(address: string, error: unknown): Failure {
  const { message } = asFailure(error);
  const status = (error as { statusCode?: number }).statusCode;
  if (
    status === 401 ||
    status === 403 ||
    status === 404 ||
    /does not seem to contain|not exist/.test(message)
  ) {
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
