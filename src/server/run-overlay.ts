import type { Range } from "vscode-languageserver";
import type { TextDocument } from "vscode-languageserver-textdocument";
import { canonical, readSource } from "./files";
import { mapLines } from "./line-map";
import type { FindingMark, LayerMark, Place, RunMarks } from "./marks";

/** Enough for the user to look at other runs and come back to one whose files have changed. */
const MOST_ORIGINALS = 256;

/** A mark on today's text. `range` is its line without the indentation. */
export type Placed<Mark> = Mark & { range: Range };

interface Original {
  text: string;
  mapped?: { onto: string; lines: Map<number, number> };
}

/** Puts a run's marks on the files as they are now. */
export class RunOverlay {
  private marks: RunMarks = { layers: [], findings: [] };
  /** Each file as a trainer read it. Undefined if it had changed before we could look. */
  private readonly originals = new Map<string, Original | undefined>();

  show({ layers, findings }: RunMarks): void {
    const paths = new Map<string, string>();
    const settle = <Mark extends Place>(mark: Mark): Mark => {
      const file = paths.get(mark.file) ?? canonical(mark.file);
      paths.set(mark.file, file);
      this.remember({ ...mark, file });
      return { ...mark, file };
    };
    this.marks = { layers: layers.map(settle), findings: findings.map(settle) };
  }

  get filesWithFindings(): string[] {
    return this.marks.findings.map(({ file }) => file);
  }

  layersIn(file: string | undefined, document: TextDocument): Placed<LayerMark>[] {
    return this.place(this.marks.layers, file, document);
  }

  findingsIn(file: string | undefined, document: TextDocument): Placed<FindingMark>[] {
    return this.place(this.marks.findings, file, document);
  }

  private remember(place: Place): void {
    const key = keyOf(place);
    let original = this.originals.get(key);
    if (!this.originals.delete(key)) {
      const source = readSource(place.file);
      original = source && source.modifiedAt <= place.startedAt ? { text: source.text } : undefined;
    }
    // A map keeps the order of insertion, so the first is the one unused for longest.
    this.originals.set(key, original);
    const [oldest] = this.originals.keys();
    if (oldest && this.originals.size > MOST_ORIGINALS) this.originals.delete(oldest);
  }

  private place<Mark extends Place>(
    marks: Mark[],
    file: string | undefined,
    document: TextDocument,
  ) {
    const text = document.getText();
    return marks.flatMap((mark): Placed<Mark>[] => {
      const original = mark.file === file ? this.originals.get(keyOf(mark)) : undefined;
      if (!original) return [];
      if (original.mapped?.onto !== text) {
        original.mapped = { onto: text, lines: mapLines(original.text, text) };
      }
      const line = original.mapped.lines.get(mark.line - 1);
      return line === undefined ? [] : [{ ...mark, range: codeOnLine(document, line) }];
    });
  }
}

function keyOf({ file, startedAt }: Place): string {
  return `${startedAt}:${file}`;
}

function codeOnLine(document: TextDocument, line: number): Range {
  const whole = { start: { line, character: 0 }, end: { line: line + 1, character: 0 } };
  const text = document.getText(whole).trimEnd();
  return {
    start: { line, character: text.length - text.trimStart().length },
    end: { line, character: text.length },
  };
}
