// `# ulpscope: ignore[rule, rule]` on a report's line or alone on the line above it, and
// `# ulpscope: ignore-file[rule]` anywhere. Without brackets, either one means every rule.
import { indentBefore, lineAround, lineEnding } from "./lines";
import type { Edit, Span } from "./rule";

const DIRECTIVE = /(?:#|\/\/)[ \t]*ulpscope:[ \t]*ignore(-file)?(?:\[([^\]\r\n]*)\])?(?![\w[-])/g;

export class Suppressions {
  private readonly directives: { covers: Span; rules?: string[] }[] = [];

  constructor(text: string, isComment: (offset: number) => boolean) {
    for (const { 1: wholeFile, 2: listed, index } of text.matchAll(DIRECTIVE)) {
      if (!isComment(index)) continue;
      let covers = lineAround(text, index);
      if (wholeFile) covers = { from: 0, to: text.length };
      else if (indentBefore(text, index) !== undefined) {
        covers = lineAround(text, covers.to + (text.startsWith("\r\n", covers.to) ? 2 : 1));
      }
      this.directives.push({ covers, rules: listed?.split(",").map((rule) => rule.trim()) });
    }
  }

  hides(rule: string, at: Span): boolean {
    return this.directives.some(
      ({ covers, rules }) =>
        covers.from <= at.to && at.from <= covers.to && (!rules || rules.includes(rule)),
    );
  }
}

/** Undefined where a comment cannot go: on a line that a backslash or a string continues. */
export function suppressingEdit(text: string, rule: string, at: Span): Edit | undefined {
  const { from, to } = lineAround(text, at.from);
  const line = text.slice(from, to);
  const listEnd = /ulpscope:[ \t]*ignore\[[^\]]*(?=\])/.exec(line);
  if (listEnd) {
    const end = from + listEnd.index + listEnd[0].length;
    return { from: end, to: end, insert: `, ${rule}` };
  }
  const comment = `# ulpscope: ignore[${rule}]`;
  if (!/\\$|"""|'''/.test(line)) return { from: to, to, insert: `  ${comment}` };
  if (/\\\r?\n$/.test(text.slice(Math.max(0, from - 3), from))) return undefined;
  return { from, to: from, insert: `${/^[ \t]*/.exec(line)?.[0]}${comment}${lineEnding(text)}` };
}
