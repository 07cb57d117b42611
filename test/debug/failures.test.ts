import { createServer as createHttpServer } from "node:http";
import { createServer, type Server } from "node:net";
import { hostname } from "node:os";
import { expect, onTestFinished, test } from "vitest";
import { deadUrl, endpointFile, listen, mockProbe, TOKEN } from "../run/mock-probe";
import { folderWith, SAMPLE } from "../run/sample";
import { Adapter } from "./adapter";

async function addressOf(server: Server) {
  onTestFinished(() => void server.close());
  return { url: await listen(server), token: TOKEN };
}

const refusing = (code: string) =>
  mockProbe(() => ({ error: { code: -32000, message: "No.", data: { code } } }));
const folderWithEndpoint = (text: string) => ({ runDir: folderWith({ "p.endpoint.json": text }) });

const CASES: [string, () => object | Promise<object>, RegExp][] = [
  [
    "a dead address",
    async () => ({ url: await deadUrl(), token: TOKEN }),
    /^Could not connect to 127\.0\.0\.1:\d+ \(ECONNREFUSED\)\. Check that the trainer/,
  ],
  [
    "a web server",
    () => addressOf(createHttpServer((_request, response) => response.end("Hello"))),
    /not an Ulpscope probe/,
  ],
  [
    "a server that is not HTTP",
    () => addressOf(createServer((socket) => socket.resume().end("SSH-2.0\r\n"))),
    /not an Ulpscope probe/,
  ],
  [
    "another JSON-RPC server",
    () => mockProbe(() => ({ error: { code: -32601, message: "Method not found" } })),
    /not an Ulpscope probe/,
  ],
  ["a newer probe", () => refusing("protocol-too-old"), /newer protocol.*Update the Ulpscope/],
  ["an older probe", () => refusing("protocol-too-new"), /older protocol.*Update the trainer's/],
  [
    "a probe that greets in another protocol",
    () => mockProbe(() => ({ result: { protocol: 2, process: "p" } })),
    /newer protocol/,
  ],
  [
    "a stale endpoint file",
    async () => folderWithEndpoint(endpointFile({ url: await deadUrl(), host: hostname() })),
    /no longer running/,
  ],
  [
    "a trainer on another host",
    async () => folderWithEndpoint(endpointFile({ url: await deadUrl() })),
    /runs on node1\. Forward the port with `ssh -L/,
  ],
  [
    "an endpoint file that leads off loopback",
    // Not a loopback address, and yet it would reach only our own server if the guard failed.
    async () => {
      const { url } = await mockProbe(() => undefined);
      return folderWithEndpoint(endpointFile({ url: url.replace("127.0.0.1", "0.0.0.0") }));
    },
    /follows such a file only to this machine/,
  ],
  ["a damaged endpoint file", () => folderWithEndpoint(`{"token": "${TOKEN}`), /is damaged/],
  [
    "a record that was cut short",
    () => ({ runDir: folderWith({ "p.ulpscope.jsonl": SAMPLE.slice(0, -20) }) }),
    /no trainer of this run is listening\. Its record can still be read/,
  ],
  [
    "a token in place of the address",
    () => ({ url: `${TOKEN} !`, token: "x" }),
    /not a probe's address/,
  ],
  ["nothing", () => ({}), /give either "runDir", or "url" and "token"/],
];

test.each(CASES)("attaching to %s is explained", async (_case, target, message) => {
  const failure = await Adapter.begin("attach", await target()).catch((error: Error) => error);
  expect(failure).toMatchObject({ message: expect.stringMatching(message) });
  expect(String(failure)).not.toContain(TOKEN);
});

test("a bad condition or hit count is unverified, with the reason", async () => {
  const editor = new Adapter();
  await editor.initializeRequest();
  const refused = [
    ...(await editor.breakAt("train.py", { line: 3, condition: "__import__('os')" })),
    ...(await editor.breakOn({ name: "layer:head", hitCondition: "often" })),
    ...(await editor.tick({ spike: "loss >", nonFinite: "output > 3" })),
  ];
  expect(refused.map(({ verified, message }) => !verified && message)).toEqual([
    expect.stringMatching(/^There is no function __import__/),
    expect.stringMatching(/^A hit count is a whole number/),
    "Expected a number, a name or a statistic at the end.",
    expect.stringMatching(/^output is not a number.*absmax\(output\)/),
  ]);
});
