import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { isSecret, redact, redactSettings } from "../../src/protocol/redact";
import { fixtures } from "../paths";

const vectors: { texts: [string, string][]; settings: [string, string, boolean][] } = JSON.parse(
  readFileSync(join(fixtures, "protocol", "secrets.json"), "utf8"),
);

test.each(vectors.texts)("%s", (text, redacted) => {
  expect(redact(text)).toBe(redacted);
  expect(redact(redacted)).toBe(redacted);
});

test.each(vectors.settings)("%s = %s", (name, value, expected) => {
  expect(isSecret(name, value)).toBe(expected);
});

test("a checkpoint's secrets are hidden in groups, wrappers and command lines", () => {
  const settings = {
    "cfg._content.token._val": "made-up",
    "credentials.github": "made-up",
    argv: "[train.py, --token, made-up, --max_tokens, 8]",
    "command.0": "--password",
    "command.1": "made-up",
    "command.2": "--tokenizer",
    "command.3": "gpt2",
  };
  expect([...redactSettings(new Map(Object.entries(settings))).values()]).toEqual([
    ...["(hidden)", "(hidden)", "[train.py, --token, (hidden), --max_tokens, 8]"],
    ...["--password", "(hidden)", "--tokenizer", "gpt2"],
  ]);
});
