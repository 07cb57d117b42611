import type { Span } from "./rule";

/** The line that holds `offset`, without its line ending. */
export function lineAround(text: string, offset: number): Span {
  let from = offset;
  while (from > 0 && !"\r\n\uFEFF".includes(text.charAt(from - 1))) from--;
  let to = offset;
  while (to < text.length && !"\r\n".includes(text.charAt(to))) to++;
  return { from, to };
}

/** The blanks before `offset`, if nothing else precedes it on its line. */
export function indentBefore(text: string, offset: number): string | undefined {
  const before = text.slice(lineAround(text, offset).from, offset);
  return /^[ \t]*$/.test(before) ? before : undefined;
}

export function lineEnding(text: string): string {
  return /\r\n|\r|\n/.exec(text)?.[0] ?? "\n";
}

export function textOf(text: string, { from, to }: Span): string {
  return text.slice(from, to);
}
