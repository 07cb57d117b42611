import { expect, test } from "vitest";
import { type Outcome, runOfferedCode } from "../quantize/offered-code";

test("the code offered for distilgpt2 and t5-small converts the layers counted", async () => {
  const outcomes = await runOfferedCode("hub");
  for (const [repo, count] of [
    ["distilbert/distilgpt2", 24],
    ["google-t5/t5-small", 96],
  ] as const) {
    const { counted, converted, drift } = outcomes[repo] as Outcome;
    expect(counted).toHaveLength(count);
    expect(converted.sort()).toEqual(counted.sort());
    expect(drift).toBeLessThan(1e-4);
  }
}, 600_000);
