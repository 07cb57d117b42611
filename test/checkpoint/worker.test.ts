import { truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { planSafetensors } from "../../src/checkpoint/safetensors-writer";
import type { ByteSource } from "../../src/checkpoint/source";
import { scanCheckpoint } from "../../src/node/checkpoints/scan";
import { withDisk } from "../../src/node/tensors/files";
import { runJob } from "../../src/node/tensors/run-job";
import { DTYPES } from "../../src/numeric/dtypes";
import { root, scratch } from "../paths";

const dist = join(root, "dist");

test("a 64 GiB file is listed before it is read, and its scan can be cancelled", async () => {
  const path = join(scratch(), "sparse.safetensors");
  const huge = { name: "huge", dtype: DTYPES.bfloat16, shape: [2 ** 20, 2 ** 15] };
  const { header } = planSafetensors([huge], {});
  writeFileSync(path, header);
  truncateSync(path, header.length + 2 ** 36);

  const work = new AbortController();
  const listed: unknown[] = [];
  const job = scanCheckpoint(
    { path },
    {
      dist,
      stats: true,
      signal: work.signal,
      onTensors: (batch) => listed.push(...batch),
      onProgress: (fraction) => fraction > 0 && work.abort(),
    },
  );
  await expect(job).rejects.toMatchObject({ code: "cancelled" });
  expect(listed).toMatchObject([{ name: "huge", bytes: 2 ** 36 }]);
  truncateSync(path);
});

test("bytes in memory are checked like a file", async () => {
  const output = { name: "output.fp32", dtype: DTYPES.float32, shape: [2] };
  const { header } = planSafetensors([output], { step: "28" });
  const bytes = Buffer.concat([header, Buffer.from(Float32Array.of(1, 7e4).buffer)]);
  const { metadata, reports } = await runJob(
    "report",
    { location: { name: "live", bytes } },
    { dist },
  );
  expect(metadata.get("step")).toBe("28");
  expect(reports).toMatchObject([{ outcome: { check: { statistics: { absmax: 7e4 } } } }]);
});

test("a file that shrinks under the reader is reported, not read as zeros", () => {
  const path = join(scratch(), "rewritten");
  writeFileSync(path, Buffer.alloc(16));
  withDisk((disk) => {
    const source = disk.open(path) as ByteSource;
    truncateSync(path, 4);
    expect(() => source.readInto(new Uint8Array(16), 0)).toThrow("shrank while it was being read");
  });
});
