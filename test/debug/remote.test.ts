import { appendFileSync, cpSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { connect, createServer, type Socket } from "node:net";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { SourceFiles } from "../../src/debug/source-files";
import { RunFolder } from "../../src/node/run/folder";
import { RemoteRun } from "../../src/node/run/remote";
import { scratch } from "../paths";
import { listen } from "../run/mock-probe";
import { folderWith } from "../run/sample";
import { Adapter } from "./adapter";
import {
  caseScript,
  endpointIn,
  lineOf,
  PATIENCE,
  recorded,
  runTrainer,
  STEPPING,
  UNTIL_TOLD,
} from "./trainer";

/** Forwards to a trainer of the test's own, as `ssh -L` would, and can break. */
async function tunnelTo(url: string) {
  const sockets = new Set<Socket>();
  let isUp = true;
  const server = createServer((near) => {
    if (!isUp) return void near.destroy();
    const far = connect(Number(new URL(url).port), "127.0.0.1");
    for (const socket of [near, far]) sockets.add(socket.on("error", () => {}));
    near.pipe(far).pipe(near);
  });
  const setUp = (up: boolean) => {
    isUp = up;
    if (!up) for (const socket of sockets) socket.destroy();
  };
  onTestFinished(() => {
    setUp(false);
    server.close();
  });
  return { url: await listen(server), setUp };
}

const says = (editor: Adapter, text: string | RegExp) =>
  vi.waitFor(() => expect(editor.output).toMatch(text), PATIENCE);

test("a stop, its hit counts and every event outlast a broken tunnel", async () => {
  const runDir = scratch();
  const exit = runTrainer(["--dir", runDir, "--wait", UNTIL_TOLD, join(runDir, "finish")]);
  const endpoint = await endpointIn(runDir);
  const tunnel = await tunnelTo(endpoint.url);
  const address = { url: tunnel.url, token: endpoint.token };
  const watcher = await RemoteRun.connect(address);
  onTestFinished(() => watcher.dispose());
  const editor = await Adapter.begin("attach", address, (editor) =>
    editor.breakOn({ name: "Linear", condition: "hits == 3 or hits == 5" }),
  );
  expect(await editor.stop()).toContain("at step 2");

  tunnel.setUp(false);
  await says(editor, "Lost the connection to rank 0");
  tunnel.setUp(true);
  await says(editor, "Reconnected to rank 0");
  expect(await editor.print("step")).toBe("2");
  expect(await editor.press("continue")).toContain("at step 4");

  await editor.continueRequest({ threadId: 1 });
  tunnel.setUp(false);
  await recorded(runDir, ({ metrics }) => (metrics.latestStep ?? 0) > 30);
  tunnel.setUp(true);
  await says(editor, /(Reconnected.*){2}/s);
  await vi.waitFor(() => expect(watcher.problems).toEqual([]), PATIENCE);
  writeFileSync(join(runDir, "finish"), "");
  expect(await editor.take("exited")).toEqual({ exitCode: 0 });
  expect(await exit).toBe(0);

  const [{ revision, end } = {}] = await vi.waitFor(() => {
    expect(watcher.processes[0]?.end).toBeDefined();
    return watcher.processes;
  }, PATIENCE);
  expect(revision).toBe((end?.seq ?? 0) + 1);
});

test("paths are mapped, changed source is told of, and missing source is fetched", async () => {
  const [remoteRoot, localRoot, runDir] = [scratch(), scratch(), scratch()];
  const [there, here] = [join(remoteRoot, "train.py"), join(localRoot, "train.py")];
  cpSync(STEPPING, there);
  writeFileSync(here, readFileSync(STEPPING, "utf8").replaceAll("\n", "\r\n"));
  void runTrainer(["--dir", runDir, "--wait", there]);
  await endpointIn(runDir);

  const line = lineOf(STEPPING, "head");
  const pathMappings = [{ localRoot, remoteRoot }];
  const editor = await Adapter.begin("attach", { runDir, pathMappings }, (editor) =>
    editor.breakAt(here, { line }),
  );
  await editor.stop();
  expect(editor.top).toMatchObject({ name: "Model", source: { path: here }, line });
  await editor.press("next");
  expect(editor.output).not.toContain("changed");

  appendFileSync(here, "# an edit\n");
  await editor.press("next");
  await says(editor, `${here} has changed since the run was launched`);

  rmSync(here);
  await editor.press("stepIn");
  const sourceReference = editor.top?.source?.sourceReference ?? 0;
  const { body } = await editor.sourceRequest({ sourceReference });
  expect(body.content).toBe(readFileSync(STEPPING, "utf8"));
});

test.each([
  ["/app/", "/app/src/a.py", "src/a.py"],
  ["C:\\job", "C:\\job\\src\\a.py", "src/a.py"],
  ["/app", "/application/a.py", undefined],
])("with the root %s, %s is mapped there and back", (remoteRoot, remote, local) => {
  const files = new SourceFiles(() => {});
  const localRoot = scratch();
  files.mappings = [{ localRoot, remoteRoot }];
  expect(files.toLocal(remote)).toBe(local ? join(localRoot, local) : remote);
  expect(files.toRemote(files.toLocal(remote))).toBe(remote);
});

test("a finished run opens read-only, on its fault as things then stood", async () => {
  const [first, runDir] = [scratch(), join(scratch(), "moved")];
  expect(await runTrainer(["--dir", first, caseScript("case_01")])).toBe(0);
  renameSync(first, runDir);
  expect((await RunFolder.read(runDir)).processes[0]?.end?.steps).toBe(80);

  const editor = await Adapter.begin("attach", { runDir });
  expect(await editor.stop()).toBe("exception: Paused on overflow at step 28, line 19");
  expect((await editor.frames(1)).map(({ name }) => name)).toEqual([
    "blocks.2.down",
    "blocks.2",
    "Model",
  ]);
  expect((await editor.values(editor.top, "Layer blocks.2.down")).output).toContain("1 Inf");
  expect(await editor.print("inf(output)")).toBe("1");
  expect(await editor.print("loss")).toBe("NaN");
  expect(await editor.print("output[0]")).toMatch(/^error: A record has no values/);
  expect(await editor.print(":skip")).toMatch(/^error: This needs the running trainer/);

  expect(await editor.press("stepOut")).toMatch(/^step: Paused in blocks.2 at step 28/);
  expect(await editor.press("continue")).toMatch(/^pause: End of the record \(finished, 80 steps/);
  await editor.continueRequest({ threadId: 1 });
  await editor.take("terminated");
});

test("a rank that fails is shown, and the survivors are paused", async () => {
  const script = readFileSync(UNTIL_TOLD, "utf8");
  const runDir = folderWith({
    "doomed.py": `${script}raise ValueError("a bad batch")  # fails\n`,
    "fine.py": script,
  });
  const startRank = (RANK: string, ...args: string[]) =>
    runTrainer(["--dir", ".", "--wait", ...args], runDir, { RANK, WORLD_SIZE: "2" });
  void startRank("0", "fine.py", "never");
  await endpointIn(runDir);
  const editor = await Adapter.begin("attach", { runDir }, (editor) =>
    editor.tick({ rankFailure: undefined }),
  );
  await recorded(runDir, ({ metrics }) => metrics.latestStep);
  void startRank("1", "doomed.py", "doomed.py");

  const line = lineOf(join(runDir, "doomed.py"), "fails");
  expect(await editor.stop()).toBe(`exception: Failed at step 0, line ${line}`);
  expect((await editor.exceptionInfoRequest({ threadId: 2 })).body.description).toBe(
    "rank 1 raised ValueError: a bad batch",
  );
  expect(await editor.stop()).toMatch(/^pause: Paused at step/);
  expect(await editor.print(":skip")).toMatch(/^error: This would change 1 of 2 ranks/);
  await editor.continueRequest({ threadId: 1 });
  await vi.waitFor(async () => {
    expect((await editor.threadsRequest()).body.threads).toEqual([{ id: 1, name: "rank 0" }]);
  }, PATIENCE);
});
