// The whole `ulpscope inspect` process, against torch's loop alone and against just reading.
import assert from "node:assert";
import { execFileSync, spawnSync } from "node:child_process";
import { mkdtempSync, rmSync, truncateSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { root, venvPython } from "../scripts/paths.mjs";

const folder = mkdtempSync(join(tmpdir(), "ulpscope-bench-"));
const cli = join(root, "dist", "cli.js");
const reportsMemory = join(folder, "memory.cjs");

/** The best of `runs` of a whole Node process. */
function timed(args, runs = 7) {
  const results = Array.from({ length: runs }, () => {
    const started = performance.now();
    const options = { encoding: "utf8", maxBuffer: 2 ** 30 };
    const { status, stdout, stderr } = spawnSync(
      process.execPath,
      ["-r", reportsMemory, ...args],
      options,
    );
    assert.equal(status, 0, stdout + stderr);
    const seconds = (performance.now() - started) / 1000;
    const { maxRSS, userCPUTime, systemCPUTime } = JSON.parse(stderr);
    return {
      seconds,
      cpu: (userCPUTime + systemCPUTime) / 1e6,
      megabytes: maxRSS * 1.024e-3,
      stdout,
    };
  });
  return results.sort((a, b) => a.seconds - b.seconds)[0];
}

/** A safetensors file of zeros that takes no room on disk. */
function sparse(name, tensors, shape) {
  const bytes = 2 * shape[0] * shape[1];
  const entries = Array.from({ length: tensors }, (_, i) => [
    `model.layers.${i >> 4}.block.${i & 15}.weight`,
    { dtype: "BF16", shape, data_offsets: [i * bytes, (i + 1) * bytes] },
  ]);
  const json = Buffer.from(JSON.stringify(Object.fromEntries(entries)));
  const length = Buffer.alloc(8);
  length.writeBigUInt64LE(BigInt(json.length));
  const path = join(folder, name);
  writeFileSync(path, Buffer.concat([length, json]));
  truncateSync(path, 8 + json.length + tensors * bytes);
  return path;
}

const JUST_READ = `const fs = require("fs"), file = fs.openSync(process.argv[1]), into = Buffer.alloc(2 ** 18);
while (fs.readSync(file, into) > 0);`;

try {
  writeFileSync(
    reportsMemory,
    `if (require("worker_threads").isMainThread) process.on("exit", () => console.error(JSON.stringify(process.resourceUsage())));`,
  );
  const dense = join(folder, "dense.safetensors");
  const torch = JSON.parse(
    execFileSync(venvPython, [join(root, "bench", "checkpoints.py"), dense]),
  );
  const ours = timed([cli, "inspect", dense, "--stats", "--json"]);
  const [{ zeros, absmax, sum }] = JSON.parse(ours.stdout).tensors;
  assert.deepEqual([zeros, absmax], [torch.zeros, torch.absmax]);
  assert(Math.abs(sum - torch.sum) < 1e-6);
  const read = timed(["-e", JUST_READ, dense]);
  const big = [8192, 8192];
  const list = timed([cli, "inspect", sparse("100GB", 746, big), "--json"]);
  const listLarger = timed([cli, "inspect", sparse("1TB", 7460, big), "--json"], 1);
  const scanLarger = timed([cli, "inspect", sparse("10GiB", 80, big), "--stats", "--json"], 1);
  const many = timed([cli, "inspect", sparse("many", 200_000, [2, 2]), "--json"], 2);

  const row = ({ seconds, cpu, megabytes }, note = "") => ({
    seconds: Number(seconds.toFixed(2)),
    "CPU seconds": Number(cpu.toFixed(2)),
    MB: megabytes ? Math.round(megabytes) : "",
    note,
  });
  console.table({
    "1 GiB bf16: torch's loop": row(
      torch,
      `best at ${torch.threads} threads, chunks of ${torch.chunk}`,
    ),
    "1 GiB bf16: ulpscope": row(
      ours,
      `${(torch.seconds / ours.seconds).toFixed(1)}x torch's speed (target 4x)`,
    ),
    "1 GiB: only reading it": row(
      read,
      `ulpscope takes ${(ours.seconds / read.seconds).toFixed(1)}x this`,
    ),
    "10 GiB bf16: ulpscope": row(scanLarger, "target 300 MB"),
    "list 100 GB": row(list, "target 0.5 s"),
    "list 1 TB": row(listLarger, "target 300 MB"),
    "list 200,000 tensors": row(many),
  });
} finally {
  rmSync(folder, { recursive: true });
}
