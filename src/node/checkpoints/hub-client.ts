import { setTimeout as sleep } from "node:timers/promises";
import { Failure } from "../../failure";
import { hubToken } from "./hub-token";

const TIMEOUT_MS = 30_000;
const MAX_RETRIES = 5;
/** For one request in all. The Hub may ask for five minutes, and someone is waiting. */
const MAX_WAIT_SECONDS = 60;

/** The requests of one listing: adds the token, and waits out a rate limit. */
export class HubClient {
  readonly url = process.env.HF_ENDPOINT?.replace(/\/$/, "") || "https://huggingface.co";
  readonly token = hubToken();
  /** These two are kept here, because the library rewords or swallows what `fetch` throws. */
  isTokenRefused = false;
  rateLimit?: Failure;

  constructor(private readonly signal?: AbortSignal) {}

  readonly fetch: typeof fetch = async (url, init) => {
    for (let retries = 0, waited = 0; ; retries++) {
      const response = await this.send(String(url), init);
      if (response.status !== 429) return withEtag(response);
      await response.body?.cancel();
      const seconds = askedWait(response.headers) ?? 2 ** retries;
      waited += seconds;
      if (retries === MAX_RETRIES || waited > MAX_WAIT_SECONDS) {
        this.rateLimit = this.tooManyRequests(seconds);
        throw this.rateLimit;
      }
      await sleep(1000 * seconds, undefined, { signal: this.signal });
    }
  };

  private async send(url: string, init?: RequestInit): Promise<Response> {
    // Large files come from a storage service, which must not see the token.
    const isHub = new URL(url).origin === new URL(this.url).origin;
    const token = isHub && !this.isTokenRefused ? this.token : undefined;
    const headers = new Headers(init?.headers);
    if (token) headers.set("authorization", `Bearer ${token.value}`);
    const signals = [AbortSignal.timeout(TIMEOUT_MS), ...(this.signal ? [this.signal] : [])];
    const response = await fetch(url, { ...init, headers, signal: AbortSignal.any(signals) });
    if (!token || response.status !== 401) return response;
    // A login expires, and that should not hide public models.
    await response.body?.cancel();
    this.isTokenRefused = true;
    return this.send(url, init);
  }

  private tooManyRequests(seconds: number): Failure {
    const when = seconds > MAX_WAIT_SECONDS ? `in ${Math.ceil(seconds / 60)} minutes` : "later";
    const login = this.token && !this.isTokenRefused ? "" : ", or run `hf auth login` for more";
    return new Failure(
      "hub-unavailable",
      `The Hub allows no more requests for now (429). Try again ${when}${login}.`,
    );
  }
}

/** In seconds. The Hub's own header is `RateLimit: "resolvers";r=0;t=55`. */
function askedWait(headers: Headers): number | undefined {
  const [, seconds] =
    /\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)/.exec(headers.get("ratelimit") ?? "") ??
    /^(\d+)$/.exec(headers.get("retry-after") ?? "") ??
    [];
  return seconds === undefined ? undefined : Number(seconds);
}

/** The library insists on an ETag, which listing has no use for and which some mirrors drop. */
function withEtag(response: Response): Response {
  if (!response.ok || response.headers.has("etag")) return response;
  const headers = new Headers(response.headers);
  headers.set("etag", '""');
  return new Response(response.body, { status: response.status, headers });
}
