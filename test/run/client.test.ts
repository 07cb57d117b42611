import { createServer } from "node:net";
import { expect, onTestFinished, test } from "vitest";
import { isLoopback, parseUrl } from "../../src/node/run/address";
import { ProbeClient } from "../../src/node/run/client";
import { HELLO, listen, mockProbe, TOKEN } from "./mock-probe";

const LAYER = { model: "M", module: "m" };
const frame = (id: number, ...bytes: number[]) => Buffer.from([id, 0, 0, 0, ...bytes]);

/** A client whose probe answers `hello`, and leaves the rest to `answer`. */
async function connect(answer: Parameters<typeof mockProbe>[0]): Promise<ProbeClient> {
  const address = await mockProbe((request, socket) =>
    request.method === "hello" ? HELLO : answer(request, socket),
  );
  const client = await ProbeClient.connect(address);
  onTestFinished(() => client.close());
  return client;
}

test("tensors are put together from the frames of their own request", async () => {
  const client = await connect(({ id }, socket) => {
    for (const data of [frame(id, 1, 2), frame(id + 1, 9), frame(id, 3)]) socket.send(data);
    return { result: { bytes: 3 } };
  });
  expect(await client.tensors(LAYER, new AbortController().signal)).toEqual(Uint8Array.of(1, 2, 3));
});

test("missing bytes are an error", async () => {
  const client = await connect(() => ({ result: { bytes: 3 } }));
  await expect(client.tensors(LAYER, new AbortController().signal)).rejects.toMatchObject({
    code: "transfer-incomplete",
  });
});

test("an aborted transfer leaves the connection usable", async () => {
  const client = await connect(({ method }) => (method === "pause" ? { result: {} } : undefined));
  const cancel = new AbortController();
  const transfer = client.tensors(LAYER, cancel.signal);
  cancel.abort();
  await expect(transfer).rejects.toMatchObject({ name: "AbortError" });
  expect(await client.request("pause", {})).toEqual({});
});

test("a request fails when the probe goes away", async () => {
  const client = await connect((_request, socket) => void socket.terminate());
  await expect(client.request("pause", {})).rejects.toMatchObject({ code: "connection-lost" });
});

test("subscribing waits for the history, even one that ends in an unknown event", async () => {
  const events = [
    { type: "resumed", seq: 0, time: 0, reason: "continue" },
    { type: "quorum", seq: 1, time: 0 },
  ];
  const client = await connect((_request, socket) => {
    setImmediate(() => socket.send(JSON.stringify({ method: "events", params: { events } })));
    return { result: { next: 2 } };
  });
  const seen: unknown[] = [];
  await client.subscribe(0, (event) => seen.push(event));
  expect(seen).toEqual([events[0]]);
});

test("a server that never speaks is given up on", async () => {
  const server = createServer((socket) => socket.resume());
  onTestFinished(() => void server.close());
  const address = { url: await listen(server), token: TOKEN };
  await expect(ProbeClient.connect(address, 50)).rejects.toMatchObject({ code: "no-answer" });
});

test.each([
  ["4000", true],
  ["localhost:4000", true],
  ["ws://[::1]:4000", true],
  ["ws://127.0.0.1.example.invalid:4000", false],
  ["ws://127.0.0.1@example.invalid:4000", false],
])("whether %s is on this machine", (text, expected) => {
  expect(isLoopback(parseUrl(text))).toBe(expected);
});
