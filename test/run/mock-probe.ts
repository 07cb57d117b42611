import { once } from "node:events";
import { type AddressInfo, createServer, type Server } from "node:net";
import { onTestFinished } from "vitest";
import { type WebSocket, WebSocketServer } from "ws";

export const TOKEN = "s3cret-token";

interface Request {
  id: number;
  method: string;
}

/** A WebSocket server that replies with what `answer` returns. It closes with the test. */
export async function mockProbe(
  answer: (request: Request, socket: WebSocket) => object | undefined,
): Promise<{ url: string; token: string }> {
  const server = new WebSocketServer({ host: "127.0.0.1", port: 0 });
  server.on("connection", (socket) => {
    socket.on("message", (data) => {
      const request: Request = JSON.parse(String(data));
      const reply = answer(request, socket);
      if (reply) socket.send(JSON.stringify({ jsonrpc: "2.0", id: request.id, ...reply }));
    });
  });
  onTestFinished(() => server.close());
  await once(server, "listening");
  return { url: `ws://127.0.0.1:${(server.address() as AddressInfo).port}`, token: TOKEN };
}

export const HELLO = { result: { protocol: 1, process: "p" } };

export async function listen(server: Server): Promise<string> {
  await once(server.listen(0, "127.0.0.1"), "listening");
  return `ws://127.0.0.1:${(server.address() as AddressInfo).port}`;
}

/** The address of a server that has just closed. */
export async function deadUrl(): Promise<string> {
  const server = createServer();
  const url = await listen(server);
  await once(server.close(), "close");
  return url;
}

export function endpointFile(fields: object): string {
  const usual = { protocol: 1, token: TOKEN, process: "p", rank: 0, host: "node1", pid: 1 };
  return JSON.stringify({ ...usual, ...fields });
}
