// `inspect hf://…` against a mock of the Hub, which serves files that transformers wrote.
import { execFile } from "node:child_process";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { createServer, type OutgoingHttpHeaders, type RequestListener } from "node:http";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { promisify } from "node:util";
import { afterAll, beforeAll, beforeEach, describe, expect, test } from "vitest";
import { cli, fixtures, scratch, venvPython } from "../paths";
import { ulpscope } from "./answers";

const TOKEN = "hf_test";
const SHARDED = join(fixtures, "checkpoints", "hf_sharded");
const SINGLE = join(fixtures, "checkpoints", "hf_trainer", "checkpoint-4");
const REVISIONS: Record<string, string> = {
  main: SINGLE,
  "refs%2Fpr%2F1": SHARDED,
  "team%2Fbranch": SHARDED,
};

let requests: { server: string; url: string; token?: string }[] = [];
/** The headers of a 429 to answer with, if any. */
let limit: (url: string) => OutgoingHttpHeaders | false;
let hub: string;
let storage: string;
const closers: (() => void)[] = [];

async function serve(name: string, listener: RequestListener): Promise<string> {
  const server = createServer((request, response) => {
    const token = request.headers.authorization?.replace("Bearer ", "");
    requests.push({ server: name, url: request.url ?? "", token });
    listener(request, response);
  });
  await new Promise<void>((resolve) => server.listen(0, "127.0.0.1", resolve));
  closers.push(() => server.close());
  return `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
}

beforeAll(async () => {
  storage = await serve("storage", ({ url = "", headers }, response) => {
    const bytes = readFileSync(decodeURIComponent(url.slice(1)));
    const [from = 0, to = bytes.length] = headers.range?.match(/\d+/g)?.map(Number) ?? [];
    const part = bytes.subarray(from, to + 1);
    const range = `bytes ${from}-${from + part.length - 1}/${bytes.length}`;
    // The library then asks this server directly.
    const cache = "Hit from cloudfront";
    response.writeHead(206, { "content-range": range, etag: "1", "x-cache": cache }).end(part);
  });
  hub = await serve("hub", ({ url = "", headers: { authorization } }, response) => {
    const limited = limit(url);
    if (limited) return response.writeHead(429, limited).end();
    if (authorization ? authorization !== `Bearer ${TOKEN}` : url.includes("/private/")) {
      return response.writeHead(401).end();
    }
    if (url === "/api/whoami-v2") {
      const accessToken = { displayName: "test", role: "read" };
      return response.end(JSON.stringify({ name: "user", auth: { accessToken } }));
    }
    const [, revision = "", file = ""] = /^\/org\/\w+\/resolve\/([^/]+)\/(.+)/.exec(url) ?? [];
    const path = REVISIONS[revision] && join(REVISIONS[revision], file);
    if (!path) return response.writeHead(404).end();
    return existsSync(path)
      ? response.writeHead(302, { location: `${storage}/${encodeURIComponent(path)}` }).end()
      : response.writeHead(404, { "x-error-code": "EntryNotFound" }).end();
  });
});
beforeEach(() => {
  requests = [];
  limit = () => false;
});
afterAll(() => {
  for (const close of closers) close();
});

/** Nothing is inherited, so that the login of whoever runs the tests is out of reach. */
function environment(settings: Record<string, string>) {
  const home = settings.HOME ?? scratch();
  const { SYSTEMROOT } = process.env;
  return { SYSTEMROOT, HOME: home, USERPROFILE: home, HF_ENDPOINT: hub, ...settings };
}

function inspect(address: string, settings: Record<string, string> = {}) {
  const args = [cli, "inspect", `hf://org/${address}`, "--json"];
  return new Promise<{ tensors?: { name: string }[]; error?: { code: string; message: string } }>(
    (resolve) =>
      execFile(process.execPath, args, { env: environment(settings) }, (_, stdout) =>
        resolve(JSON.parse(stdout)),
      ),
  );
}

const outlines = new Map<string, object[]>();

/** What the Hub's listing of a folder must match. */
function listingOf(folder: string) {
  if (!outlines.has(folder)) {
    const path = folder === SINGLE ? join(folder, "model.safetensors") : folder;
    outlines.set(folder, ulpscope("inspect", path).tensors);
  }
  return { tensors: outlines.get(folder) };
}

describe("the token", () => {
  const HOME = scratch();
  const saved = join(HOME, ".cache", "huggingface", "token");
  beforeAll(async () => {
    limit = () => false;
    const login = `import huggingface_hub; huggingface_hub.login("${TOKEN}")`;
    await promisify(execFile)(venvPython, ["-c", login], { env: environment({ HOME }) });
  });

  test.each<[string, Record<string, string>]>([
    ["the home folder", { HOME }],
    ["XDG_CACHE_HOME", { XDG_CACHE_HOME: join(HOME, ".cache") }],
    ["HF_HOME", { HF_HOME: join(saved, "..") }],
    ["HF_TOKEN_PATH", { HF_TOKEN_PATH: saved }],
    ["HF_TOKEN", { HF_TOKEN: `${TOKEN}\n` }],
  ])("is found through %s, and goes only to the Hub", async (_, settings) => {
    expect(await inspect("private", settings)).toMatchObject(listingOf(SINGLE));
    const seen = new Set(requests.map(({ server, token }) => `${server} ${token}`));
    expect([...seen]).toEqual([`hub ${TOKEN}`, "storage undefined"]);
  });

  test("is not sent if the user has turned that off", async () => {
    const { error } = await inspect("private", { HOME, HF_HUB_DISABLE_IMPLICIT_TOKEN: "1" });
    expect(error?.message).toContain("run `hf auth login`");
    expect(requests.filter(({ token }) => token)).toEqual([]);
  });

  test("is named if it is refused, and hides no public model", async () => {
    const settings = { HOME, HF_TOKEN: "hf_expired" };
    expect(await inspect("public", settings)).toMatchObject(listingOf(SINGLE));
    const { error } = await inspect("private", settings);
    expect(error?.message).toContain("refused the token in HF_TOKEN");
  });

  test("is not shown if it is malformed", async () => {
    const path = join(scratch(), "token");
    writeFileSync(path, `${TOKEN}\n${TOKEN}`);
    const { error } = await inspect("private", { HF_TOKEN_PATH: path });
    expect(error?.message).toContain(`token in ${path} has characters`);
    expect(error?.message).not.toContain(TOKEN);
  });
});

test.each(["refs/pr/1", "refs/pr/1/model.safetensors.index.json", "team%2Fbranch"])(
  "the revision in @%s is listed",
  async (rest) => expect(await inspect(`public@${rest}`)).toMatchObject(listingOf(SHARDED)),
);

describe("a 429", () => {
  test.each([{ ratelimit: '"resolvers";r=0;t=1' }, {}])(
    "is waited out, given %j",
    async (headers) => {
      const times: number[] = [];
      limit = () => times.push(Date.now()) === 1 && headers;
      expect(await inspect("public")).toMatchObject(listingOf(SINGLE));
      expect((times[1] ?? 0) - (times[0] ?? 0)).toBeGreaterThan(900);
    },
  );

  test("that goes on is reported", async () => {
    limit = () => ({ "retry-after": "0" });
    expect((await inspect("public")).error?.message).toContain("no more requests for now (429)");
    expect(requests).toHaveLength(6);
  });

  test("that asks for minutes is reported at once", async () => {
    limit = (url) => url.includes("00002") && { ratelimit: '"resolvers";r=0;t=240' };
    expect((await inspect("public@refs/pr/1")).error).toEqual({
      code: "hub-unavailable",
      message: expect.stringContaining("Try again in 4 minutes"),
    });
  });
});
