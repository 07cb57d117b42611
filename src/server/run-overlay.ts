import type { Range } from "vscode-languageserver";
import type { TextDocument } from "vscode-languageserver-textdocument";
import { mapLines } from "./line-map";
import type { FindingMark, LayerMark, Place, RunMarks } from "./marks";
import { hasHash, type Original, Originals } from "./originals";

/** A mark on today's text. `range` is its line without the indentation. */
export type Placed<Mark> = Mark & { range: Range };

interface Anchored<Mark> {
  mark: Mark;
  original: Original;
}

/** Puts a run's marks on the files as they are now. */
export class RunOverlay {
  readonly originals = new Originals();
  private layers: Anchored<LayerMark>[] = [];
  private findings: Anchored<FindingMark>[] = [];
  private readonly mapped = new WeakMap<Original, { onto: string; lines: Map<number, number> }>();

  show({ layers, findings }: RunMarks): void {
    const anchor = <Mark extends Place>(mark: Mark) => ({
      mark,
      original: this.originals.of(mark),
    });
    this.layers = layers.map(anchor);
    this.findings = findings.map(anchor);
  }

  get filesWithFindings(): string[] {
    return this.findings.map(({ original }) => original.path);
  }

  layersIn(file: string | undefined, document: TextDocument): Placed<LayerMark>[] {
    return this.place(this.layers, file, document);
  }

  findingsIn(file: string | undefined, document: TextDocument): Placed<FindingMark>[] {
    return this.place(this.findings, file, document);
  }

  private place<Mark extends Place>(
    marks: Anchored<Mark>[],
    file: string | undefined,
    document: TextDocument,
  ) {
    return marks.flatMap(({ mark, original }): Placed<Mark>[] => {
      if (original.path !== file) return [];
      const line = this.linesOf(original, mark, document.getText()).get(mark.line - 1);
      return line === undefined ? [] : [{ ...mark, range: codeOnLine(document, line) }];
    });
  }

  private linesOf(original: Original, { sha256 }: Place, text: string): Map<number, number> {
    const latest = this.mapped.get(original);
    if (latest?.onto === text) return latest.lines;
    // An undo or a checkout can bring back a text that was gone when the run was first shown.
    if (original.text === undefined && sha256 && hasHash(text, sha256)) original.text = text;
    const lines = original.text === undefined ? new Map() : mapLines(original.text, text);
    this.mapped.set(original, { onto: text, lines });
    return lines;
  }
}

function codeOnLine(document: TextDocument, line: number): Range {
  const whole = { start: { line, character: 0 }, end: { line: line + 1, character: 0 } };
  const text = document.getText(whole).trimEnd();
  return {
    start: { line, character: text.length - text.trimStart().length },
    end: { line, character: text.length },
  };
}
