import { expect, test } from "vitest";
import { RunFolder } from "../../src/node/run/folder";
import { findingsOf } from "../../src/run/run";
import { Adapter } from "../debug/adapter";
import { caseScript } from "../debug/trainer";
import { scratch, venvPython } from "../paths";

test.each(["healthy_01", "healthy_02"])("%s never stops", async (name) => {
  const runDir = scratch();
  const launch = { python: venvPython, runDir, program: caseScript(name) };
  const editor = await Adapter.begin("launch", launch);
  const stops: unknown[] = [];
  editor.on("stopped", ({ body }) => {
    stops.push(body);
    void editor.continueRequest(body);
  });
  expect(await editor.take("exited")).toEqual({ exitCode: 0 });
  expect(stops).toEqual([]);

  const { processes } = await RunFolder.read(runDir);
  expect(processes[0]?.end?.steps).toBeGreaterThan(0);
  expect(findingsOf(processes).filter(({ finding }) => finding.severity !== "info")).toEqual([]);
});
