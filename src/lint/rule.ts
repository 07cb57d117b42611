import type { SyntaxFault } from "./config/syntax";
import type { ConfigNode } from "./config/tree";
import type { Trace } from "./python/trace";

/** Offsets into the text in UTF-16 units, as JavaScript and the language protocol count them. */
export interface Span {
  from: number;
  to: number;
}

export interface Edit extends Span {
  insert: string;
}

export interface QuickFix {
  title: string;
  edits: Edit[];
}

export type Severity = "error" | "warning" | "info";

export interface Report {
  at: Span;
  message: string;
  /** What to do about it, as a sentence. */
  fix: string;
  /** The rule's own, if absent. A report that rests on a guess is `info`. */
  severity?: Severity;
  /** Only where the edit is certain to be right. */
  quickFix?: QuickFix;
}

/** What a rule reads, for each kind of file. */
export interface Subjects {
  python: Trace;
  deepspeed: ConfigNode;
  accelerate: ConfigNode;
  /** Either kind of config, if it cannot be parsed. */
  syntax: { text: string; fault: SyntaxFault };
}

export interface Rule<Subject extends keyof Subjects> {
  id: string;
  subject: Subject;
  severity: Severity;
  /** Markdown for the reference page: what goes wrong, and when the rule keeps quiet. */
  explanation: string;
  /** A test holds the rule to both. */
  example: { wrong: string; right: string };
  check(subject: Subjects[Subject]): Iterable<Report>;
}

export type AnyRule = { [Subject in keyof Subjects]: Rule<Subject> }[keyof Subjects];
