// "Safe to resume" is said only of a checkpoint with weights, all of which was read.
import { join } from "node:path";
import { beforeAll, describe, expect, test } from "vitest";
import { expectTensors, ulpscope, verdictsIn, written } from "./answers";

let folder: string;
const at = (name: string) => join(folder, name);

beforeAll(async () => {
  folder = await written("checkpoint/write_spoiled.py");
});

test("a NaN is found wherever a pickle holds it", async () => {
  const [hidden, sound] = [await verdictsIn(at("hidden")), await verdictsIn(at("sound"))];
  expect(hidden.size).toBe(40);
  for (const [name, { findings, clean }] of hidden) {
    expect.soft(findings.join(), name).toMatch(/^error non-finite/);
    expect.soft(clean, name).toBe(false);
    expect.soft(sound.get(name), name).toEqual({ findings: [], clean: true, verdict: SAFE });
  }
});

const SAFE = "safe to resume";

describe("inspect", () => {
  test.each(["numpy2.pt", "numpy4.pt", "numpy5.pt"])("%s holds what NumPy says", (name) => {
    expect(expectTensors(at(name))).toMatchObject({ extra: 0, step: 500 });
  });

  test.each(["dumped.pkl", "distributed"])("%s holds what torch says", (name) => {
    expect(expectTensors(at(name)).extra).toBe(0);
  });

  test("an optimizer object is listed as its state_dict", () => {
    const { extra, tensors } = expectTensors(at("objects.pt"));
    expect(extra).toBe(0);
    expect(tensors.at(-1)).toMatchObject({ name: "optimizer.state.1.step", parameter: "bias" });
  });

  test("a distributed checkpoint of safetensors is cut short only if it is", () => {
    expect(ulpscope("audit", at("distributed_short")).error.code).toBe("truncated");
  });
});

describe("audit", () => {
  const CASES: [name: string, findings: string[], clean: boolean][] = [
    ["distributed", [], true],
    ["numpy2.pt", [], true],
    ["numpy_scale.pt", ["error collapsed-loss-scale"], false],
    ["nan_loss.pt", ["info non-finite-record"], true],
    ["bytes.pt", ["info not-checked"], false],
    ["records.pt", ["info not-checked"], false],
    ["empty_model.pt", ["error no-weights"], false],
    ["empty_model_and_more.pt", ["error no-weights"], false],
    ["no_model.pt", ["error no-weights"], false],
    ["unnamed_model.pt", [], true],
    ["nan_score.pt", ["info non-finite-record"], true],
    ["export.ckpt", ["info weights-only"], false],
    ["chunks", ["error zero-tail"], false],
    ["adam.pt", ["info one-part"], false],
    ["stripped.pt", ["info weights-only"], false],
    ["fresh_Adam_500.pt", ["warning missing-part"], false],
    ["fresh_Adam_0.pt", [], true],
    ["fresh_SGD_500.pt", [], true],
    ["infinite_lr.pt", ["error non-finite-optimizer-state"], false],
    ["infinite_max_grad_norm.pt", [], true],
    ["infinite_list.pt", ["error non-finite-weights"], false],
    ["empty.safetensors", ["error no-weights"], false],
    ["ungathered.safetensors", ["error ungathered-weights"], false],
    ["flat.safetensors", ["error ungathered-weights"], false],
    ["one_ungathered.safetensors", ["error ungathered-weights"], false],
    ["layers.safetensors", [], true],
    ["mid_row.safetensors", ["error zero-tail"], false],
    ["whole_rows.safetensors", ["warning zero-tail"], false],
    ["whole_tensor.safetensors", ["warning zero-tail"], false],
    ["half.safetensors", ["error zero-tail"], false],
    ["all.safetensors", ["error zero-tail"], false],
    ["legacy.pt", [], true],
    ["skipped.pt", ["error zero-tail"], false],
    ["zero_bias.safetensors", [], true],
    ["new_adapter.safetensors", [], true],
    ["zero_norms.safetensors", [], true],
    ["pruned.safetensors", [], true],
    ["triangle.safetensors", [], true],
    ["padded.safetensors", ["info zero-rows"], true],
    ["hole.safetensors", ["error zero-hole"], false],
    ["pruned_rows.safetensors", [], true],
    ["legacy_tail.pt", ["error zero-tail"], false],
  ];
  let verdicts: Awaited<ReturnType<typeof verdictsIn>>;
  beforeAll(async () => {
    verdicts = await verdictsIn(folder, ...CASES.map(([name]) => name));
  });

  test.each(CASES)("%s: %j", (name, findings, clean) => {
    expect(verdicts.get(name)).toMatchObject({ findings, clean });
    expect(verdicts.get(name)?.verdict === SAFE).toBe(clean);
  });

  test("what was not all read is no error, and is not the last clean", () => {
    expect(ulpscope("audit", at("series"))).toMatchObject({
      status: 0,
      lastClean: at("series/step-1.pt"),
    });
  });
});
