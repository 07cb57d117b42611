import { Handles } from "@vscode/debugadapter";
import type { DebugProtocol as Dap } from "@vscode/debugprotocol";
import { Failure } from "../failure";
import { fileName } from "../run/describe";
import type { SourceFiles } from "./source-files";
import type { Stop, StopFrame } from "./stop/stop";
import { type Subject, scopesOf, type Variable } from "./stop/variables";

interface ShownFrame {
  stop: Stop;
  frame: StopFrame;
  isInnermost: boolean;
}

type Container = Pick<Variable, "children" | "subject">;

/** Answers the editor's questions about stops, and keeps the handles that it gives out. */
export class Inspector {
  private readonly frames = new Numbered<ShownFrame>();
  private readonly containers = new Numbered<Container>();
  private readonly sources = new Handles<{ stop: Stop; file: string }>();

  constructor(private readonly files: SourceFiles) {}

  /** Call when no rank is held any more. */
  forget(): void {
    this.frames.clear();
    this.containers.clear();
    this.sources.reset();
  }

  frame(frameId: number): ShownFrame | undefined {
    return this.frames.get(frameId);
  }

  subject(reference: number): Subject | undefined {
    return this.containers.get(reference)?.subject;
  }

  /** Innermost first, with lines from 1. */
  stack(stop: Stop): Dap.StackFrame[] {
    return stop.frames().map((frame, depth) => ({
      id: this.frames.add({ stop, frame, isInnermost: depth === 0 }),
      name: frame.name,
      source: frame.file ? this.source(stop, frame.file) : undefined,
      line: frame.line ?? 0,
      column: frame.file ? 1 : 0,
    }));
  }

  scopes(frameId: number): Dap.Scope[] {
    const shown = this.frames.get(frameId);
    if (!shown) return [];
    return scopesOf(shown.stop, shown.frame, shown.isInnermost).map((scope) => ({
      name: scope.name,
      variablesReference: this.containers.add({ children: scope.variables }),
      expensive: scope.isExpensive ?? false,
    }));
  }

  async variables(reference: number): Promise<Dap.Variable[]> {
    const found = (await this.containers.get(reference)?.children?.()) ?? [];
    return found.map((variable) => this.present(variable));
  }

  present(variable: Variable) {
    const { name, value, evaluateName, subject, children } = variable;
    return {
      name,
      value,
      evaluateName,
      variablesReference: children ? this.containers.add(variable) : 0,
      presentationHint: { attributes: ["readOnly"] },
      // VS Code hands this to the `when` clauses of the Variables menu.
      __vscodeVariableMenuContext: subject && (subject.tensor ? "tensor" : "layer"),
    };
  }

  /** The trainer's own copy of a file that is not on this machine. */
  async sourceText(reference: number): Promise<string> {
    const source = this.sources.get(reference);
    if (source) return (await source.stop.client.request("source", { file: source.file })).text;
    const advice = 'If there is a copy here, set "pathMappings" in the debug configuration.';
    throw new Failure("unsupported", `This file is on the trainer's machine. ${advice}`);
  }

  private source(stop: Stop, file: string): Dap.Source {
    const name = fileName(file);
    if (stop.isLive && stop.process.sources.get(file) && !this.files.isHere(file)) {
      const sourceReference = this.sources.create({ stop, file });
      return { name, path: file, sourceReference, origin: "from the trainer" };
    }
    const origin = this.files.hasChanged(file) ? "changed since launch" : undefined;
    return { name, path: this.files.toLocal(file), origin };
  }
}

/** Unlike `Handles`, it never gives a number out again, so a stale one finds nothing. */
class Numbered<Item> extends Map<number, Item> {
  private next = 1;

  add(item: Item): number {
    this.set(this.next, item);
    return this.next++;
  }
}

export function exceptionInfo(stop: Stop): Dap.ExceptionInfoResponse["body"] {
  const { cause, finding } = stop;
  const paragraphs = finding
    ? [[cause.text ?? finding.message, ...finding.consequences].join(" "), `Fix: ${finding.fix}`]
    : [cause.text];
  if (stop.isLive && stop.event.reason === "fault") {
    paragraphs.push(
      "Is precision the cause? What If, the light bulb on the debug toolbar, replays the step.",
    );
  }
  return {
    exceptionId: cause.title ?? cause.description,
    description: paragraphs.join("\n\n"),
    breakMode: "always",
  };
}
