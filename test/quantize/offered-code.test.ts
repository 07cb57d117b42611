// The torchao code that a check of a file offers, run on the model that the file is of.
import { beforeAll, expect, test } from "vitest";
import { type Outcome, runOfferedCode } from "./offered-code";

let outcomes: Record<string, Outcome>;
const outcomeOf = (name: string) => outcomes[name] as Outcome;

beforeAll(async () => {
  outcomes = await runOfferedCode("small");
});

test.each([
  "under_model.pt",
  "under_any_key.pt",
  "with_average.pt",
  "parallel.pt",
  "compiled.pt",
  "into_compiled.pt",
  "into_checkpointed.pt",
  "distributed",
])("%s converts the three linear layers that it counts", (name) => {
  const { counted, converted } = outcomeOf(name);
  expect(counted).toHaveLength(3);
  expect(converted.map((it) => it.replace(/.*\./, ""))).toEqual(["linear1", "linear2", "head"]);
});

test("a layer is named as the model names it", () => {
  expect(outcomeOf("parallel.pt").counted).toContain("head");
});

test("a layer that is used twice is converted in both places", () => {
  const { counted, converted } = outcomeOf("used_twice.pt");
  expect(converted).toEqual(["0.0", "1.0"]);
  expect(counted.sort()).toEqual(converted);
});

test("a name that looks like code stays a name", () => {
  const { counted, converted } = outcomeOf("marked.safetensors");
  expect(counted).toEqual([expect.stringContaining("raise SystemExit")]);
  expect(converted).toEqual(counted);
});

test("GPT-2's Conv1D layers are swapped, and compute what they did", () => {
  const { counted, converted, drift } = outcomeOf("gpt2_body");
  expect(counted).toHaveLength(4);
  expect(converted.sort()).toEqual(counted.map((it) => `transformer.${it}`).sort());
  expect(drift).toBeLessThan(1e-5);
});

test("t5's embeddings are kept", () => {
  const { counted, converted, kept } = outcomeOf("t5");
  expect(counted).toHaveLength(16);
  expect(converted.sort()).toEqual(counted.sort());
  expect(kept.shared).toContain("embedding");
});
