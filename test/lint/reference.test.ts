import { readdirSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { RULES } from "../../src/lint/catalog";
import { referencePage } from "../../src/lint/reference";
import { root } from "../paths";
import { lint } from "./check";

const LANGUAGES = {
  python: "python",
  deepspeed: "json",
  accelerate: "yaml",
  syntax: "yaml",
} as const;

test("the reference page is up to date", async () => {
  await expect(referencePage()).toMatchFileSnapshot(join(root, "docs", "rules.md"));
});

test("every rule file is in the catalog, under its own name", () => {
  const files = readdirSync(join(root, "src", "lint", "rules"));
  expect(RULES.map(({ id }) => `${id}.ts`).sort()).toEqual(files.sort());
});

test.for(RULES)("$id reports only its wrong example", ({ id, subject, example }) => {
  expect(lint(example.wrong, LANGUAGES[subject]).map(({ rule }) => rule)).toEqual([id]);
  expect(lint(example.right, LANGUAGES[subject])).toEqual([]);
});
