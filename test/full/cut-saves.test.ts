// Real saves, cut short after every write and with each file taken away. A copy is clean exactly
// if its library resumes from it as though the run had gone on.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, describe, expect, test } from "vitest";
import { expectTensors, findingsOf, TWO_RANKS, ulpscope, written } from "../checkpoint/answers";

/** The copies of a case that the audit would resume from. */
function cleanCopies(folder: string, name: string): string[] {
  const cuts = join(folder, "cuts", name);
  return readdirSync(cuts).filter((cut) => {
    const save = readdirSync(join(cuts, cut)).sort().at(-1) ?? "";
    return ulpscope("audit", join(cuts, cut, save)).lastClean;
  });
}

/** `doubted` are copies that the library happens to resume from, though a file is missing. */
function expectAgreement(folder: string, name: string, doubted: string[] = []): void {
  const answers: Record<string, boolean> = JSON.parse(
    readFileSync(join(folder, "cuts", `${name}.json`), "utf8"),
  );
  const resumed = Object.keys(answers).filter((cut) => answers[cut] && !doubted.includes(cut));
  expect(Object.values(answers)).toContain(false);
  expect(answers.finished).toBe(!name.startsWith("save_"));
  expect(cleanCopies(folder, name).sort()).toEqual(resumed.sort());
}

describe("one process", () => {
  let folder: string;
  beforeAll(async () => {
    folder = await written("full/cut_saves.py");
  }, 600_000);

  test.each([
    "trainer",
    "save_only_model",
    "peft",
    "shards",
    "accelerate",
    "accelerate with an object",
    "diffusers",
    "lightning",
    "save_weights_only",
    "lightning sharded",
  ])("%s", (name) => expectAgreement(folder, name));

  test("trainer with peft", () => {
    // The Trainer has the adapter's configuration already. Nothing else could load the folder.
    expectAgreement(folder, "trainer with peft", ["without adapter_config.json"]);
  });

  test.each(["save_only_model/checkpoint-2", "save_weights_only/last.ckpt"])(
    "%s is finished, and has only weights",
    (path) => expect(findingsOf(join(folder, path))).toEqual(["info weights-only"]),
  );

  test("a pipeline's variants are audited", () => {
    expect(findingsOf(join(folder, "variants"))).toEqual([]);
    const { checkpoints, findings } = ulpscope("audit", join(folder, "spoiled_variant"));
    expect(checkpoints).toHaveLength(1);
    expect(findings).toMatchObject([
      { kind: "non-finite-weights", message: expect.stringMatching(/^unet\/.*fp16/) },
    ]);
  });
});

describe("two ranks", () => {
  let folder: string;
  beforeAll(async () => {
    folder = await written("full/cut_distributed_saves.py", ...TWO_RANKS);
  }, 900_000);

  test.each(["deepspeed 0", "deepspeed 2", "deepspeed 3", "distributed"])("%s", (name) =>
    expectAgreement(folder, name),
  );

  test("the Trainer's save needs each rank's random state", () => {
    const clean = cleanCopies(folder, "two ranks");
    expect(clean).toContain("finished");
    expect(clean.filter((cut) => cut.includes("rng_state"))).toEqual([]);
  });

  test("chunks in safetensors are put together", () => {
    for (const name of ["safetensors", "for_the_hub"])
      expect(expectTensors(join(folder, name)).extra).toBe(0);
    expect(findingsOf(join(folder, "safetensors"))).toEqual([]);
    expect(findingsOf(join(folder, "for_the_hub"))).toEqual(["info not-checked"]);
  });

  test("one rank's shards are not the whole", () => {
    expect(findingsOf(join(folder, "one_rank.pt"))).toEqual(["info not-checked"]);
  });
});
