import { readdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { expectTensors, findingsOf, TWO_RANKS, ulpscope, written } from "../checkpoint/answers";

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
    rmSync(join(tag, readdirSync(tag).findLast((file) => file.includes("optim_states")) ?? ""));
    expect(ulpscope("inspect", path).error.code).toBe("missing-shard");
  });
});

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
