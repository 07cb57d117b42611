import { cpSync, readdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import {
  expectTensors,
  findingsOf,
  TWO_RANKS,
  ulpscope,
  verdictsIn,
  written,
} from "../checkpoint/answers";

describe("DeepSpeed on two ranks", () => {
  let folder: string;
  beforeAll(async () => {
    folder = await written("full/write_deepspeed.py", ...TWO_RANKS);
  }, 600_000);

  test.each([1, 2, 3])("stage %i has its masters and moments named", (stage) => {
    const path = join(folder, `stage${stage}`);
    expect(expectTensors(path)).toMatchObject({ format: "DeepSpeed", step: 1 });
    expect(findingsOf(path)).toEqual([]);

    const tag = join(path, "global_step1");
    for (const file of readdirSync(tag).filter((it) => it.endsWith("_states.pt"))) {
      const mixed = join(folder, `mixed${stage}-${file}`);
      cpSync(join(folder, `later${stage}`), mixed, { recursive: true });
      cpSync(join(tag, file), join(mixed, "global_step2", file));
      expect(findingsOf(mixed), file).toEqual(["warning mixed-saves"]);
    }

    rmSync(join(tag, readdirSync(tag).findLast((file) => file.includes("optim_states")) ?? ""));
    expect(ulpscope("inspect", path).error.code).toBe("missing-shard");
  });
});

test("a shard of an earlier save is noticed, and one of frozen layers is not", async () => {
  const folder = await written("full/write_stale.py", ...TWO_RANKS);
  for (const [kind, count, findings] of [
    ["sound", 7, []],
    ["stale", 5, ["warning mixed-saves"]],
  ] as const) {
    const names = readdirSync(join(folder, kind)).map((name) => join(kind, name, "step-6"));
    const verdicts = await verdictsIn(folder, ...names);
    expect(verdicts.size).toBe(count);
    for (const [name, verdict] of verdicts) {
      expect.soft(verdict, name).toMatchObject({ findings, clean: kind === "sound" });
    }
  }
}, 600_000);

describe("slow and large files", () => {
  let folder: string;
  beforeAll(async () => {
    folder = await written("full/write_large_checkpoints.py");
  }, 600_000);
  afterAll(() => rmSync(folder, { recursive: true }));

  test("Lightning", () => {
    const path = join(folder, "lightning.ckpt");
    expect(expectTensors(path)).toMatchObject({ format: "Lightning, torch.save", step: 3 });
    expect(findingsOf(path)).toEqual([]);
  });

  test("values past 4 GiB in a zip64 archive", () => {
    expect(ulpscope("inspect", join(folder, "sparse.pt"), "--stats").tensors).toMatchObject([
      { name: "after", zeros: 3, sum: 3 },
      { name: "big", shape: [2 ** 31 + 8], nan: 1, zeros: 2 ** 31 + 7 },
    ]);
  });

  test.each(["openai-community/gpt2", "google-t5/t5-small"])(
    "%s, from disk and the Hub",
    (repo) => {
      const path = join(folder, repo.split("/")[1] ?? "");
      const { extra, tensors } = expectTensors(path);
      expect(extra).toBe(0);
      expect(findingsOf(path).filter((finding) => !finding.startsWith("info"))).toEqual([]);

      const outline = ({ name, dtype, shape }: Record<string, unknown>) => ({ name, dtype, shape });
      expect(ulpscope("inspect", `hf://${repo}`).tensors?.map(outline)).toEqual(
        tensors.map(outline),
      );
    },
  );
});
