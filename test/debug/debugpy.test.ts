import { spawn } from "node:child_process";
import { once } from "node:events";
import { join } from "node:path";
import { DebugClient } from "@vscode/debugadapter-testsupport";
import { expect, onTestFinished, test } from "vitest";
import { scratch, venvPython } from "../paths";
import { Adapter } from "./adapter";
import { endpointIn, lineOf, STEPPING } from "./trainer";

/** Real debugpy, which launches the trainer under the probe, as the Python debugger would. */
class PythonDebugger extends DebugClient {
  private readonly child = spawn(venvPython, ["-m", "debugpy.adapter"]);

  constructor() {
    super(venvPython, "", "debugpy");
    this.connect(this.child.stdout, this.child.stdin);
    // Its adapter ends what it launched when the editor goes.
    onTestFinished(() => void this.child.stdin.end());
  }
}

test("debugpy and Ulpscope each stop one process in their own way", async () => {
  const runDir = join(scratch(), "run");
  const python = new PythonDebugger();
  await python.initializeRequest();
  const initialized = once(python, "initialized");
  const args = ["--dir", runDir, "--wait", STEPPING];
  const launched = python.send("launch", { module: "ulpscope", args, console: "internalConsole" });
  await initialized;
  const source = { path: STEPPING };
  const line = lineOf(STEPPING, "head");
  await python.setBreakpointsRequest({ source, breakpoints: [{ line, condition: "step == 2" }] });
  await Promise.all([python.configurationDoneRequest(), launched]);

  await endpointIn(runDir);
  const onLine = once(python, "stopped");
  const editor = await Adapter.begin("attach", { runDir }, (editor) =>
    editor.breakOn({ name: "layer:blocks.1", condition: "step == 1 and hits == 1" }),
  );
  expect(await editor.stop()).toMatch(/^function breakpoint: Paused in blocks\.1 at step 1/);
  expect(await editor.print("hidden", "hover")).toMatch(/^error/);
  expect(await editor.press("stepIn")).toContain("in blocks.1.up");
  expect(await editor.print("hidden", "hover")).toMatch(/^fp32 \[3, 8\]/);
  await editor.continueRequest({ threadId: 1 });

  const { threadId } = (await onLine)[0].body;
  const [top] = (await python.stackTraceRequest({ threadId })).body.stackFrames;
  const { body } = await python.evaluateRequest({ expression: "step", frameId: top?.id });
  expect([top?.line, body.result]).toEqual([line, "2"]);
  // The probe's socket still answers, although debugpy holds the process.
  await editor.breakOn({ name: "layer:head", condition: "step == 5 and hits == 1" });

  await python.setBreakpointsRequest({ source, breakpoints: [] });
  await python.continueRequest({ threadId });
  expect(await editor.stop()).toContain("in head at step 5");
  await editor.continueRequest({ threadId: 1 });
  expect(await editor.take("exited")).toEqual({ exitCode: 0 });
});
