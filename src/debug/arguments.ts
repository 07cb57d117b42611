import { Failure } from "../failure";

const PIECE = /"((?:\\"|[^"])*)"|'([^']*)'|([^\s"']+)|(\s+)|["']/g;

/**
 * Splits a typed command line at its spaces, outside quotes. No shell sees it, so nothing is
 * expanded, and a backslash stays as it is for the sake of Windows paths.
 */
export function splitArguments(line: string): string[] {
  const words: string[] = [];
  let isInWord = false;
  for (const [piece, doubled, single, plain, space] of line.matchAll(PIECE)) {
    const text = doubled?.replaceAll('\\"', '"') ?? single ?? plain;
    if (text !== undefined) words.push((isInWord ? words.pop() : "") + text);
    else if (!space) throw new Failure("bad-arguments", `A ${piece} is not closed. Add another.`);
    isInWord = text !== undefined;
  }
  return words;
}
