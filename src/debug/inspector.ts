import { Handles } from "@vscode/debugadapter";
import type { DebugProtocol } from "@vscode/debugprotocol";
import type { Frame } from "../protocol/events";
import { describeKind, describeOrigin, fileName, joinParts } from "../run/describe";
import type { ProcessState } from "../run/process";
import { type Scope, scopesOf, type Variable } from "./variables";

/** Answers the editor's questions about held ranks, and keeps the handles that it gives out. */
export class Inspector {
  private readonly frames = new Handles<() => Scope[]>();
  private readonly containers = new Handles<() => Variable[]>();

  /** Call when no rank is held any more. */
  forget(): void {
    this.frames.reset();
    this.containers.reset();
  }

  /** Innermost first, with lines from 1. */
  stack(process: ProcessState): DebugProtocol.StackFrame[] {
    const { stop } = process;
    if (!stop) return [];
    // Variables hang from a frame, so there has to be one.
    const frames: Frame[] = stop.frames.length > 0 ? stop.frames : [{ name: `step ${stop.step}` }];
    return frames.map((frame, depth) => ({
      id: this.frames.create(() => scopesOf(process, frame, depth === 0)),
      name: frame.name,
      source: frame.file ? { name: fileName(frame.file), path: frame.file } : undefined,
      line: frame.line ?? 0,
      column: frame.file ? 1 : 0,
    }));
  }

  scopes(frameId: number): DebugProtocol.Scope[] {
    return this.frames
      .get(frameId, () => [])()
      .map(({ name, variables }) => ({
        name,
        variablesReference: this.containers.create(variables),
        expensive: false,
      }));
  }

  variables(reference: number): DebugProtocol.Variable[] {
    return this.containers
      .get(reference, () => [])()
      .map(({ name, value, children }) => ({
        name,
        value,
        variablesReference: children ? this.containers.create(children) : 0,
        presentationHint: { attributes: ["readOnly"] },
      }));
  }
}

export function exceptionInfo(process: ProcessState): DebugProtocol.ExceptionInfoResponse["body"] {
  const finding = process.stopFinding;
  if (!finding) {
    const description = "A value is not finite, and the probe has not said where it began.";
    return { exceptionId: "NaN/Inf", description, breakMode: "always" };
  }
  const { message, consequences, fix } = finding;
  return {
    exceptionId: joinParts([describeKind(finding), describeOrigin(finding, process)]),
    description: `${[message, ...consequences].join(" ")}\n\nFix: ${fix}`,
    breakMode: "always",
  };
}
