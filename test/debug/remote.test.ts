// The socket that `--listen` opens. It is on loopback here, which makes no difference to it.
import { execFileSync, spawnSync } from "node:child_process";
import { once } from "node:events";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { createServer } from "node:tls";
import { expect, onTestFinished, test } from "vitest";
import { ProbeClient } from "../../src/node/run/client";
import { endpointFiles } from "../../src/node/run/endpoints";
import { cli, scratch, venvPython } from "../paths";
import { Adapter } from "./adapter";
import { endpointIn, IDLE, runTrainer } from "./trainer";

function certificate() {
  const [cert, key] = [join(scratch(), "cert.pem"), join(scratch(), "key.pem")];
  const kind = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ulpscope";
  execFileSync("openssl", [...kind.split(" "), "-keyout", key, "-out", cert], { stdio: "pipe" });
  return { cert, key };
}

async function listening(flags: string[]) {
  const folder = scratch();
  writeFileSync(join(folder, "idle.py"), IDLE);
  const exit = runTrainer(["--dir", "run", "--listen", "127.0.0.1", ...flags, "idle.py"], folder);
  const runDir = join(folder, "run");
  await endpointIn(runDir);
  const [file] = await endpointFiles(runDir);
  const { remoteUrl: url, token } = JSON.parse(readFileSync(file as string, "utf8"));
  const finish = () => {
    writeFileSync(join(folder, "finish"), "");
    return exit;
  };
  return { url, token, runDir, finish };
}

test("an editor attaches over TLS, and the token goes to no other certificate", async () => {
  const { cert, key } = certificate();
  const { url, token, runDir, finish } = await listening(["--tls-cert", cert, "--tls-key", key]);
  expect(url).toMatch(/^wss:/);
  const editor = await Adapter.begin("attach", { url, token });
  expect((await editor.threadsRequest()).body.threads).toHaveLength(1);
  await expect(ProbeClient.connect({ url, token: `x${token}` })).rejects.toMatchObject({
    code: "wrong-token",
  });

  const other = certificate();
  const heard: Buffer[] = [];
  const pem = { cert: readFileSync(other.cert), key: readFileSync(other.key) };
  const stranger = createServer(pem, (socket) => socket.on("data", (data) => heard.push(data)));
  onTestFinished(() => void stranger.close());
  await once(stranger.listen(0, "127.0.0.1"), "listening");
  const { port } = stranger.address() as AddressInfo;
  await expect(
    ProbeClient.connect({ url: `wss://127.0.0.1:${port}`, token }),
  ).rejects.toMatchObject({ code: "wrong-certificate" });

  expect(await finish()).toBe(0);
  expect(heard).toEqual([]);
  const exports = ["--html", join(runDir, "report.html"), "--trace", join(runDir, "trace.json")];
  // The script took no step, for which the exit code is 2. The exports are written all the same.
  expect(spawnSync(process.execPath, [cli, "report", runDir, ...exports]).status).toBe(2);
  const files = readdirSync(runDir, { withFileTypes: true }).filter((entry) => entry.isFile());
  expect(files).toHaveLength(3);
  for (const { name } of files) {
    expect(readFileSync(join(runDir, name), "utf8")).not.toContain(token.split(".")[0]);
  }
});

test("without a certificate that socket is plain, and still needs the token", async () => {
  const { url, token, finish } = await listening([]);
  (await ProbeClient.connect({ url, token })).close();
  await expect(ProbeClient.connect({ url, token: "guess" })).rejects.toMatchObject({
    code: "wrong-token",
  });
  await finish();
});

test.each([
  [["--listen", "7331"], "Give HOST or HOST:PORT"],
  [["--listen", "127.0.0.1:99999"], "Give HOST or HOST:PORT"],
  [["--tls-cert", "cert.pem"], "Also say where to listen"],
  [["--listen", "127.0.0.1", "--tls-cert", "none.pem"], "none.pem for TLS"],
  [["--listen", "127.0.0.1", "--tls-key", "key.pem"], "needs its certificate"],
])("%j is refused before the script runs", (flags, advice) => {
  const args = ["-m", "ulpscope", ...flags, "-m", "this"];
  const { status, stdout, stderr } = spawnSync(venvPython, args, { cwd: scratch() });
  expect([status, String(stdout)]).toEqual([2, ""]);
  expect(String(stderr)).toContain(advice);
});
