// A probe with TLS ends its token with its certificate's SHA-256. So the one string that the user
// copies proves each side to the other, and a self-signed certificate will do.
import { once } from "node:events";
import { connect, type TLSSocket } from "node:tls";
import { Failure } from "../../failure";

const WSS_PORT = 443;

export function pinOf(token: string): string | undefined {
  return /\.([0-9a-f]{64})$/.exec(token)?.[1];
}

/** Nothing has been sent on the socket that this returns, nor on one that it refuses. */
export async function connectPinned(
  url: URL,
  pin: string,
  deadline: AbortSignal,
): Promise<TLSSocket> {
  const socket = connect({
    host: url.hostname.replace(/^\[|\]$/g, ""),
    port: Number(url.port || WSS_PORT),
    rejectUnauthorized: false, // the pin stands in for an authority
  });
  try {
    await once(socket, "secureConnect", { signal: deadline });
    const offered = socket.getPeerCertificate().fingerprint256?.replaceAll(":", "").toLowerCase();
    if (offered === pin) return socket;
    throw new Failure(
      "wrong-certificate",
      `The certificate at ${url.host} is not the one that this token was made with, so the token was not sent. Copy the address and the token again from the run's endpoint file.`,
    );
  } catch (error) {
    socket.destroy();
    throw error;
  }
}
