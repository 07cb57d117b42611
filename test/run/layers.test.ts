import { describe, expect, test } from "vitest";
import type { Finding } from "../../src/protocol/finding";
import { describeDtypes, describeHealth, describeTensor } from "../../src/run/describe";
import { headroomBits } from "../../src/run/headroom";
import { type Layer, LayerTree, matchesGlob } from "../../src/run/layers";
import { processOf, sampleProcess } from "./sample";

const FINE = { dtype: "float16", shape: [4], min: -1, max: 2, nan: 0, inf: 0 };
const output = (changes = {}) => ({ outputs: [{ name: "output", ...FINE, ...changes }] });
const weight = (changes = {}) => ({ parameters: [{ name: "weight", ...FINE, ...changes }] });

/** The health of a model with `list.0` and `list.1` in a ModuleList, as measured on step 5. */
function health(measures: Record<string, object>, ...findings: object[]) {
  const paths = ["", "list", "list.0", "list.1"];
  const process = processOf([
    {
      type: "model",
      model: "M",
      layers: paths.map((module) => ({ module, class: "C", parameterCount: 1 })),
    },
    {
      type: "layers",
      model: "M",
      step: 5,
      layers: Object.entries(measures).map(([module, fields]) => ({ module, ...fields })),
    },
    ...findings.map((fields, id) => ({
      type: "finding",
      finding: { id, kind: "k", severity: "error", message: "", fix: "", step: 5, ...fields },
    })),
  ]);
  return new LayerTree(process).all().map((layer) => layer.health.kind);
}

const allFine = { "": output(), "list.0": output(), "list.1": output() };
const ALL_CLEAR = ["clear", "clear", "clear", "clear"];

describe("health", () => {
  test("an infinity alone is no fault", () => {
    expect(health({ ...allFine, "list.0": output({ inf: 3 }) })).toEqual(ALL_CLEAR);
  });

  test("NaN with no finding on its step is neither a fault nor clear", () => {
    const skipped = { ...allFine, "list.0": { ...output(), outputGradient: { ...FINE, nan: 4 } } };
    expect(health(skipped)).toEqual(["tolerated", "tolerated", "tolerated", "clear"]);
    expect(health(skipped, { step: 1, lastStep: 2 })[2]).toBe("tolerated");
    expect(health(skipped, { step: 1, lastStep: 5 })[2]).toBe("affected");
  });

  test.each(["list.0", "list.0.weight"])(
    "a finding on %s marks the layer and its parents",
    (module) => {
      expect(health({ ...allFine, "list.1": output({ nan: 1 }) }, { module })).toEqual([
        "contains",
        "contains",
        "faulty",
        "affected",
      ]);
    },
  );

  test.each([
    { module: "list.0", severity: "info" },
    { module: "list.0", model: "Other" },
    { module: "no.such.layer" },
    {},
  ])("the finding %j marks nothing", (finding) => {
    expect(health(allFine, finding)).toEqual(ALL_CLEAR);
  });

  test.each([
    ["nothing", {}],
    ["only a dtype and a shape", output({ nan: undefined, inf: undefined })],
    ["only its weights", weight()],
  ])("a layer with %s is not measured, and nor is its container", (_case, measures) => {
    expect(health({ ...allFine, "list.0": measures }).slice(1)).toEqual([
      "unmeasured",
      "unmeasured",
      "clear",
    ]);
  });
});

test("the sample's tree has names, sizes, dtypes and health", () => {
  const rows = new LayerTree(sampleProcess()).all().map((layer) => {
    const { name, parameterCount, measures } = layer;
    return [
      name,
      parameterCount,
      measures && describeDtypes(measures),
      describeHealth(layer.health),
    ];
  });
  expect(rows).toEqual([
    ["Model", 4096, undefined, "overflow inside"],
    ["blocks", 4096, undefined, "overflow inside"],
    ["0", 4096, undefined, "overflow inside"],
    ["down", 4096, "fp32 → fp16", "overflow"],
    ["norm", 0, "", "not measured"],
  ]);
});

test.each([
  [{ min: -65504 / 8, max: 1 }, 3],
  [{ max: 65504 }, 0],
  [{ max: 32753 }, 0.9],
  [{ dtype: "float8_e4m3fn", max: 112 }, 2],
  [{ dtype: "bfloat16" }, undefined],
  [{ dtype: "int64" }, undefined],
  [{ inf: 1 }, undefined],
  [{ min: 0, max: 0 }, undefined],
])("the headroom of %j is %s bits", (changes, bits) => {
  expect(headroomBits({ ...FINE, ...changes })).toBe(bits);
});

test("a summary says what is known, and no more", () => {
  expect(describeTensor({ ...FINE, nan: 1200, inf: 1 })).toBe(
    "fp16 [4] · 1,200 NaN · 1 Inf · -1 to 2",
  );
  expect(describeTensor({ dtype: "float32", shape: [2] })).toBe("fp32 [2] · not measured");
});

test("a promoted layer stops showing its old fault, until that comes back or it is demoted", () => {
  const process = sampleProcess(14);
  const finding = process.stopFinding as Finding;
  const kinds = () => {
    const layer = new LayerTree(process).named(finding);
    return [layer?.health.kind, layer?.parent?.health.kind === "contains"];
  };
  const layers = [{ model: finding.model ?? "", module: finding.module ?? "" }];
  const act = (action: string) =>
    process.apply({
      type: "action",
      seq: 0,
      time: 0,
      step: 2,
      message: "",
      action,
      layers,
      dtype: "float32",
    });
  act("promote");
  expect(kinds()).toEqual(["promoted", false]);
  act("demote");
  expect(kinds()).toEqual(["faulty", true]);
  act("promote");
  process.apply({ type: "finding", seq: 0, time: 0, finding: { ...finding, lastStep: 3 } });
  expect(kinds()).toEqual(["faulty", true]);
});

test("a breakpoint's glob matches as the probe's does", () => {
  const layer = new LayerTree(sampleProcess()).named({ module: "blocks.0.down" }) as Layer;
  const matching = ["blocks.*", "*:blocks.?.down", "blocks.[0-3].down", "blocks.[!1].*", "Linear"];
  const others = [
    "blocks",
    "blocks.[!0].*",
    "blocks.[*].down",
    "blocks.[9-0].*",
    "(",
    "blocks_0_down",
  ];
  expect([...matching, ...others].filter((glob) => matchesGlob(layer, glob))).toEqual(matching);
});
