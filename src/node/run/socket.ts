import type { WebSocket } from "ws";
import { Failure } from "../../failure";
import { type Address, parseUrl } from "./address";
import { noAnswer, notAProbe, unreachable, wrongToken } from "./connection-failures";
import { connectPinned, pinOf } from "./pinned-tls";

const UNAUTHORIZED = 401;

/** Makes the WebSocket handshake, and gives up when `deadline` aborts. */
export async function openSocket(address: Address, deadline: AbortSignal): Promise<WebSocket> {
  const url = parseUrl(address.url);
  const token = address.token.trim();
  // No header can carry other characters, so no probe makes such a token.
  if (!/^[!-~]+$/.test(token)) throw wrongToken(url.host);

  const ws = await import("ws"); // on need, so that the extension and the command start sooner
  const pin = url.protocol === "wss:" ? pinOf(token) : undefined;
  const secured = pin && (await secure(url, pin, deadline));
  const socket = new ws.WebSocket(url, {
    ...(secured && { createConnection: () => secured }),
    headers: { Authorization: `Bearer ${token}` },
    perMessageDeflate: false,
  });
  return new Promise((resolve, reject) => {
    const fail = (failure: Error) => {
      reject(failure);
      socket.terminate();
    };
    const giveUp = () => fail(noAnswer(url.host));
    deadline.addEventListener("abort", giveUp);
    if (deadline.aborted) giveUp();

    socket.on("open", () => {
      deadline.removeEventListener("abort", giveUp);
      resolve(socket);
    });
    socket.on("unexpected-response", (_request, { statusCode }) => {
      fail(statusCode === UNAUTHORIZED ? wrongToken(url.host) : notAProbe(url.host));
    });
    // This stays on for good. After the handshake, "close" follows every error and tells the story.
    socket.on("error", ({ code }: NodeJS.ErrnoException) => {
      const spokeNonsense = code === undefined || code.startsWith("HPE_") || code === "EPROTO";
      reject(spokeNonsense ? notAProbe(url.host) : unreachable(url.host, code));
    });
  });
}

function secure(url: URL, pin: string, deadline: AbortSignal) {
  return connectPinned(url, pin, deadline).catch((error: NodeJS.ErrnoException) => {
    if (error instanceof Failure) throw error;
    if (deadline.aborted) throw noAnswer(url.host);
    const code = String(error.code);
    throw code.startsWith("ERR_SSL") ? notAProbe(url.host) : unreachable(url.host, code);
  });
}
