import { isIPv4 } from "node:net";
import { Failure } from "../../failure";

/** Where a probe listens, and the token that it asks for. */
export interface Address {
  url: string;
  token: string;
}

/** Takes "ws://host:port", "host:port", or a bare port on this machine. */
export function parseUrl(text: string): URL {
  const trimmed = text.trim();
  const located = /^\d+$/.test(trimmed) ? `127.0.0.1:${trimmed}` : trimmed;
  const full = located.includes("://") ? located : `ws://${located}`;
  const url = URL.canParse(full) ? new URL(full) : undefined;
  if (url?.protocol !== "ws:" && url?.protocol !== "wss:") {
    // The text stays out of the message: it may be a token, pasted in the wrong place.
    throw new Failure(
      "bad-address",
      "That is not a probe's address. Use the `url` from the run's endpoint file, such as ws://127.0.0.1:41234.",
    );
  }
  url.hash = "";
  return url;
}

/** The same for every way of writing one address, and safe to show. */
export function addressKey(text: string): string {
  return parseUrl(text).origin;
}

export function isLoopback({ hostname }: URL): boolean {
  if (isIPv4(hostname)) return hostname.startsWith("127.");
  return hostname === "localhost" || hostname === "[::1]";
}
