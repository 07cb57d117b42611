import { Failure } from "../failure";
import { damaged, overLimit, truncated } from "./failures";
import { LIMITS } from "./limits";
import { type ByteSource, readBytes } from "./source";

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** Reads a JSON object in UTF-8. Python may have written bare NaNs into it. */
export function readJsonObject(source: ByteSource): Record<string, unknown> {
  if (source.size > LIMITS.jsonBytes) throw overLimit(source.name, LIMITS.jsonBytes, "bytes");
  const bytes = readBytes(source, 0, source.size);
  const text = new TextDecoder().decode(bytes);
  // In UTF-16 and UTF-32, half or more of the bytes of any JSON are zero.
  if (/^[\ufffd\0]{0,7}[\s{]\0[\0\s"}]{2}/.test(text)) {
    throw new Failure(
      "invalid-index",
      `${source.name} is in UTF-16 or UTF-32, and Python's libraries read it only as UTF-8. Save it again as UTF-8.`,
    );
  }
  const { json, isClosed } = quoteNonFinite(text);
  if (!isClosed) throw truncated(source, "the rest of its JSON");
  let parsed: unknown;
  try {
    parsed = JSON.parse(json);
  } catch (error) {
    const position = /at position (\d+)/.exec(String(error))?.[1];
    const line = position && ` at line ${json.slice(0, Number(position)).split("\n").length}`;
    const defect = `its JSON is malformed${line ?? ""}`;
    throw damaged("invalid-index", source.name, defect);
  }
  if (isObject(parsed)) return parsed;
  throw damaged("invalid-index", source.name, "it is not a JSON object");
}

/** Empty if the file is missing or damaged. */
export function optionalJson(source: ByteSource | undefined): Record<string, unknown> {
  try {
    return source ? readJsonObject(source) : {};
  } catch (error) {
    if (error instanceof Failure) return {};
    throw error;
  }
}

function quoteNonFinite(text: string): { json: string; isClosed: boolean } {
  let inString = false;
  let depth = 0;
  const json = text.replace(/\\.|["{}]|NaN|-?Infinity/gs, (token) => {
    if (token === '"') inString = !inString;
    else if (inString || token[0] === "\\") return token;
    else if (token === "{") depth++;
    else if (token === "}") depth--;
    else return `"${token}"`;
    return token;
  });
  return { json, isClosed: depth <= 0 && text.trim() !== "" };
}

/** The object's numbers, strings and booleans, as metadata. */
export function scalarsOf(object: unknown): Map<string, string> {
  const entries = isObject(object) ? Object.entries(object) : [];
  return new Map(
    entries
      .filter(([, value]) => typeof value !== "object")
      .map(([key, value]) => [key, String(value)]),
  );
}
