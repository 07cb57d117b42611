// Ulpscope sends no telemetry. A file that joins these lists must keep docs/remote.md true.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { root } from "../paths";

function filesMatching(folder: string, pattern: RegExp): string[] {
  return readdirSync(join(root, folder), { recursive: true, encoding: "utf8" })
    .filter((name) => /\.(tsx?|py)$/.test(name) && !name.includes("_vendor"))
    .filter((name) => pattern.test(readFileSync(join(root, folder, name), "utf8")))
    .map((name) => name.replaceAll("\\", "/"))
    .sort();
}

test("only the run's socket and the Hub's listing reach the network", () => {
  const reaches =
    /"node:(https?|http2|tls|dgram|dns)"|\b(connect|createConnection)\b.*"node:net"|import\("ws"\)|await fetch\(|telemetry|XMLHttpRequest|sendBeacon/i;
  expect(filesMatching("src", reaches)).toEqual([
    "node/checkpoints/hub-client.ts",
    "node/run/pinned-tls.ts",
    "node/run/socket.ts",
  ]);
  expect(filesMatching("webview", reaches)).toEqual([]);
});

test("the probe's only clients are the relay between ranks and the webhook of --notify", () => {
  const reaches =
    /^\s*(import|from) (urllib\.request|http\.client|requests|httpx|[\w.]*websockets\.\w+\.client)\b|create_connection\(/m;
  expect(filesMatching("python/ulpscope", reaches)).toEqual(["link/relay.py", "link/webhook.py"]);
});
