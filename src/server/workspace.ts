import type {
  CodeAction,
  CodeLens,
  Hover,
  InlayHint,
  Position,
  Range,
} from "vscode-languageserver";
import type { Hazard } from "../lint/lint";
import { layerTitle } from "../run/layers";
import { describeFloat } from "./float-hover";
import type { OpenFile } from "./open-file";
import { actionsFor } from "./problems";
import { RunOverlay } from "./run-overlay";
import { readSettings } from "./settings";

/** The open files and the shown run, and the answer to each of the editor's questions. */
export class Workspace {
  /** By URI. */
  readonly files = new Map<string, OpenFile>();
  readonly overlay = new RunOverlay();
  settings = readSettings({});
  /** Whether the client has our extension's commands. */
  hasCommands = false;

  hazardsIn(file: OpenFile): Hazard[] {
    const { enabled, ignore } = this.settings.lint;
    return enabled ? file.hazards.filter(({ rule }) => !ignore.includes(rule)) : [];
  }

  hints(uri: string, { start, end }: Range): InlayHint[] {
    if (!this.settings.source.inlayHints) return [];
    return this.layersIn(uri)
      .filter(({ range }) => start.line <= range.end.line && range.end.line <= end.line)
      .map(({ range, hint, hover }) => ({
        position: range.end,
        label: hint,
        tooltip: { kind: "markdown", value: hover },
        paddingLeft: true,
      }));
  }

  lenses(uri: string): CodeLens[] {
    if (!this.hasCommands || !this.settings.source.codeLens) return [];
    return this.layersIn(uri)
      .filter(({ defines }) => defines)
      .flatMap(({ range, worst }) => {
        // A lens draws `$(name)` as an icon.
        const name = layerTitle(worst).replaceAll("$(", "\\$(");
        return [
          { title: `Check ${name}`, command: "ulpscope.checkNamedLayer" },
          { title: "Break on it", command: "ulpscope.breakOnLayer" },
        ].map((command) => ({ range, command: { ...command, arguments: [worst] } }));
      });
  }

  hover(uri: string, position: Position): Hover | undefined {
    const file = this.files.get(uri);
    const number =
      this.settings.source.floatHover && file?.numberAt(file.document.offsetAt(position));
    if (file && number) {
      const range = file.rangeOf(number);
      const value = describeFloat(file.document.getText(range));
      if (value) return { range, contents: { kind: "markdown", value } };
    }
    const mark = this.layersIn(uri).find(
      ({ range: { start, end } }) =>
        start.line === position.line &&
        start.character <= position.character &&
        position.character < end.character,
    );
    return mark && { range: mark.range, contents: { kind: "markdown", value: mark.hover } };
  }

  actions(uri: string, { start, end }: Range): CodeAction[] {
    const file = this.files.get(uri);
    if (!file) return [];
    return this.hazardsIn(file).flatMap((hazard) => {
      const range = file.rangeOf(hazard.at);
      const isNear = range.start.line <= end.line && start.line <= range.end.line;
      return isNear ? actionsFor(file, hazard, this.hasCommands) : [];
    });
  }

  private layersIn(uri: string) {
    const file = this.files.get(uri);
    return file ? this.overlay.layersIn(file.path, file.document) : [];
  }
}
