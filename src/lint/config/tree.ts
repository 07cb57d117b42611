import type { QuickFix, Span } from "../rule";

/** A setting in a JSON or YAML file. Its span is that of its value. */
export interface ConfigNode extends Span {
  /** Absent for a mapping or a list. */
  value?: string | number | boolean | null;
  /** From its key to the end of its value, or only the key of a mapping. */
  at: Span;
  /** The dotted path, for messages. */
  path: string;
  entries: Map<string, ConfigNode>;
}

export function setting(node: ConfigNode | undefined, ...keys: string[]): ConfigNode | undefined {
  return keys.reduce((parent, key) => parent?.entries.get(key), node);
}

/** Both libraries also take a number in quotes. */
export function numberIn(node: ConfigNode | undefined): number | undefined {
  const value = node?.value;
  if (typeof value === "string" && /^-?\d+(\.\d+)?$/.test(value)) return Number(value);
  return typeof value === "number" ? value : undefined;
}

export function replaceValue({ from, to }: ConfigNode, insert: string): QuickFix {
  return { title: `Change to ${insert}`, edits: [{ from, to, insert }] };
}

/** "a, b or c" */
export function listed(choices: readonly string[]): string {
  return choices.join(", ").replace(/, (?!.*, )/, " or ");
}
