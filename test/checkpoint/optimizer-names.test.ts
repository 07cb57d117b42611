import { execFile, spawnSync } from "node:child_process";
import { join } from "node:path";
import { promisify } from "node:util";
import { beforeAll, expect, test } from "vitest";
import { withCheckpoint } from "../../src/node/tensors/location";
import { cli, scratch, venvPython } from "../paths";

const folder = scratch();

beforeAll(async () => {
  await promisify(execFile)(venvPython, [join(import.meta.dirname, "write_optimizers.py"), folder]);
});

/** In the order of the optimizer's numbers. */
function owners(name: string): (string | undefined)[] {
  return withCheckpoint({ path: join(folder, name) }, ({ tensors }) =>
    tensors.filter((it) => it.name.endsWith(".exp_avg")).map(({ parameter }) => parameter),
  );
}

test("the names that an optimizer saved are used, across its groups", () => {
  expect(owners("named.pt")).toEqual(["norm.weight", "k.weight", "q.weight", "embed.weight"]);
});

test("without them, only a shape that one weight has gives a name", () => {
  const none = undefined;
  expect(owners("numbered.pt")).toEqual(["model.norm.weight", none, none, "model.embed.weight"]);
  expect(owners("bundle")).toEqual(["embed.weight", none, none, "norm.weight"]);
  expect(owners("foreign.pt")).toEqual([none, none]);
});

test("an audit says whose state is broken", () => {
  const { stdout } = spawnSync(process.execPath, [cli, "audit", join(folder, "bundle")]);
  expect(String(stdout)).toMatch(/"optimizer\.state\.0\.exp_avg"\s+\(of\s+"embed\.weight"\)/);
});
