import { WebSocket } from "ws";
import { type Address, parseUrl } from "./address";
import { noAnswer, notAProbe, unreachable, wrongToken } from "./connection-failures";

const UNAUTHORIZED = 401;

/** Makes the WebSocket handshake, and gives up when `deadline` aborts. */
export async function openSocket(address: Address, deadline: AbortSignal): Promise<WebSocket> {
  const url = parseUrl(address.url);
  const token = address.token.trim();
  // No header can carry other characters, so no probe makes such a token.
  if (!/^[!-~]+$/.test(token)) throw wrongToken(url.host);

  const socket = new WebSocket(url, {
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
