import type { Range } from "vscode-languageserver";
import type { TextDocument } from "vscode-languageserver-textdocument";
import { Failure } from "../failure";
import { FileLinter, type Hazard } from "../lint/lint";
import { isRelevant, type Language } from "../lint/relevance";
import type { Span } from "../lint/rule";
import { pathOf } from "./files";

/** A document in the editor, with what has been worked out about its current text. */
export class OpenFile {
  readonly path: string | undefined;
  private readonly linter: FileLinter;
  private linted?: { text: string; hazards: Hazard[] };

  constructor(
    readonly document: TextDocument,
    readonly language: Language,
  ) {
    this.path = pathOf(document.uri);
    this.linter = new FileLinter(language);
  }

  get hazards(): Hazard[] {
    const text = this.document.getText();
    if (this.linted?.text !== text) this.linted = { text, hazards: this.lint(text) };
    return this.linted.hazards;
  }

  /** Only in a file that uses torch. */
  numberAt(offset: number): Span | undefined {
    const text = this.document.getText();
    return isRelevant("python", text) ? this.linter.python(text)?.numberAt(offset) : undefined;
  }

  rangeOf({ from, to }: Span): Range {
    return { start: this.document.positionAt(from), end: this.document.positionAt(to) };
  }

  private lint(text: string): Hazard[] {
    try {
      return this.linter.lint(text);
    } catch (error) {
      if (!(error instanceof Failure)) throw error;
      const notice = { message: `This file is not checked. ${error.message}`, fix: "" };
      return [{ ...notice, rule: error.code, severity: "info", at: { from: 0, to: 0 } }];
    }
  }
}
