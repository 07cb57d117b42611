// The work of `ulpscope lint`. It is a bundle of its own, so that other commands load no parser.
import { readdirSync, readFileSync, type Stats, statSync } from "node:fs";
import { extname, join } from "node:path";
import { TextDocument } from "vscode-languageserver-textdocument";
import { asFailure, Failure } from "../failure";
import { RULES } from "../lint/catalog";
import { FileLinter } from "../lint/lint";
import { languageOf } from "../lint/relevance";
import type { Severity } from "../lint/rule";

// Each bundle has its own copy of the class, so the command needs this one to know ours.
export { Failure };

/** Larger files are data, such as a tokenizer's JSON. */
const LARGEST_FILE = 4 * 2 ** 20;
const NOT_THE_USERS = /^(\.|(node_modules|site-packages|__pycache__|venv)$)/;

export interface LintFinding {
  kind: string;
  severity: Severity;
  message: string;
  fix: string;
  file: string;
  /** Both from 1. */
  line: number;
  column: number;
}

export interface LintResult {
  findings: LintFinding[];
  /** How many files were read. */
  files: number;
  skipped: { file: string; reason: string }[];
}

export function lintPaths(paths: readonly string[], ignored: readonly string[]): LintResult {
  const stranger = ignored.find((id) => !RULES.some((rule) => rule.id === id));
  if (stranger !== undefined) {
    const known = RULES.map(({ id }) => id).join(", ");
    throw new Failure("usage", `There is no rule "${stranger}". The rules are ${known}.`);
  }
  const result: LintResult = { findings: [], files: 0, skipped: [] };
  const attempt = (file: string, work: () => void) => {
    try {
      work();
    } catch (error) {
      result.skipped.push({ file, reason: asFailure(error).message });
    }
  };
  const seen = new Set<string>();
  const visitFile = (file: string) => {
    if (seen.has(file)) return;
    seen.add(file);
    result.findings.push(...lintFile(file).filter(({ kind }) => !ignored.includes(kind)));
    result.files++;
  };
  // Links to folders are not followed, since they can form a loop.
  const visitFolder = (folder: string) => {
    const entries = readdirSync(folder, { withFileTypes: true });
    for (const entry of entries.sort((a, b) => (a.name < b.name ? -1 : 1))) {
      const path = join(folder, entry.name);
      if (NOT_THE_USERS.test(entry.name)) continue;
      if (entry.isDirectory()) attempt(path, () => visitFolder(path));
      else if (languageOfFile(path)) attempt(path, () => visitFile(path));
    }
  };

  for (const path of paths) {
    try {
      if (statOf(path).isDirectory()) visitFolder(path);
      else visitFile(path);
    } catch (error) {
      const { code, message } = error as NodeJS.ErrnoException;
      if (error instanceof Failure) throw new Failure(error.code, `${path}: ${message}`);
      throw new Failure("unreadable", `${path} cannot be read (${code}). Check its permissions.`);
    }
  }
  return result;
}

function statOf(path: string): Stats {
  const found = statSync(path, { throwIfNoEntry: false });
  if (!found) throw new Failure("not-found", "It does not exist. Give a file or a folder.");
  return found;
}

function languageOfFile(path: string) {
  return languageOf(extname(path).slice(1).toLowerCase());
}

function lintFile(file: string): LintFinding[] {
  const language = languageOfFile(file);
  const found = statOf(file);
  if (!language || !found.isFile()) {
    throw new Failure("unsupported", "Only .py, .json, .yaml and .yml files can be checked.");
  }
  if (found.size > LARGEST_FILE) {
    if (language !== "python") return [];
    throw new Failure("too-large", "It is over 4 MiB, which is too large to check.");
  }
  // The decoder drops a byte order mark, which editors do not count as a column.
  const text = new TextDecoder().decode(readFileSync(file));
  if (text.includes("\0")) {
    throw new Failure(
      "not-utf8",
      "It has zero bytes, as UTF-16 does, and Python cannot read it so. Save it as UTF-8.",
    );
  }
  const document = TextDocument.create(file, language, 0, text);
  return new FileLinter(language).lint(text).map(({ rule, severity, message, fix, at }) => {
    const { line, character } = document.positionAt(at.from);
    return { kind: rule, severity, message, fix, file, line: line + 1, column: character + 1 };
  });
}
