// Hazards and findings as the protocol's diagnostics, and what can be done about a hazard.
import {
  type CodeAction,
  CodeActionKind,
  type Diagnostic,
  DiagnosticSeverity,
} from "vscode-languageserver";
import type { Hazard } from "../lint/lint";
import type { Edit } from "../lint/rule";
import { suppressingEdit } from "../lint/suppression";
import type { FindingMark } from "./marks";
import type { OpenFile } from "./open-file";
import type { Placed } from "./run-overlay";

const SEVERITIES = {
  error: DiagnosticSeverity.Error,
  warning: DiagnosticSeverity.Warning,
  info: DiagnosticSeverity.Information,
};

export function hazardDiagnostic(file: OpenFile, hazard: Hazard): Diagnostic {
  return {
    range: file.rangeOf(hazard.at),
    severity: SEVERITIES[hazard.severity],
    source: "Ulpscope",
    code: hazard.rule,
    message: hazard.fix ? `${hazard.message}\nFix: ${hazard.fix}` : hazard.message,
  };
}

export function findingDiagnostic({
  range,
  severity,
  kind,
  message,
}: Placed<FindingMark>): Diagnostic {
  return { range, severity: SEVERITIES[severity], source: "Ulpscope run", code: kind, message };
}

export function actionsFor(
  file: OpenFile,
  hazard: Hazard,
  canChangeSettings: boolean,
): CodeAction[] {
  const { document, language } = file;
  const common = { kind: CodeActionKind.QuickFix, diagnostics: [hazardDiagnostic(file, hazard)] };
  const editing = (title: string, edits: Edit[]): CodeAction => {
    const changes = edits.map((edit) => ({ range: file.rangeOf(edit), newText: edit.insert }));
    return { ...common, title, edit: { changes: { [document.uri]: changes } } };
  };
  const { quickFix, rule, at } = hazard;
  const actions: CodeAction[] = [];
  if (quickFix) actions.push({ ...editing(quickFix.title, quickFix.edits), isPreferred: true });
  // Trainer and Accelerate read DeepSpeed's file as strict JSON, which a comment would break.
  const comment = language !== "json" && suppressingEdit(document.getText(), rule, at);
  if (comment) actions.push(editing(`Ignore ${rule} on this line`, [comment]));
  if (canChangeSettings) {
    const title = `Turn off ${rule} in this workspace`;
    const command = { title, command: "ulpscope.ignoreRule", arguments: [rule] };
    actions.push({ ...common, title, command });
  }
  return actions;
}
