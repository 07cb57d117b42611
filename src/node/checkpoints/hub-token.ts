import { readFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import { Failure } from "../../failure";

export interface HubToken {
  value: string;
  /** Where it came from, for messages. They never show the value. */
  source: string;
}

/** The token that huggingface_hub would use: the environment's, or else what `hf auth login` saved. */
export function hubToken(): HubToken | undefined {
  for (const name of ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]) {
    const token = checked(process.env[name], name);
    if (token) return token;
  }
  if (/^(1|on|yes|true)$/i.test(process.env.HF_HUB_DISABLE_IMPLICIT_TOKEN ?? "")) return undefined;
  const path = savedTokenPath();
  return checked(readIfAble(path), path);
}

function savedTokenPath(): string {
  const { HF_TOKEN_PATH, HF_HOME, XDG_CACHE_HOME } = process.env;
  const home = HF_HOME || join(XDG_CACHE_HOME || join(homedir(), ".cache"), "huggingface");
  return (HF_TOKEN_PATH || join(home, "token")).replace(/^~(?=[\\/])/, homedir);
}

/** In a cluster's shared HF_HOME the file may be someone else's, and public models need no token. */
function readIfAble(path: string): string | undefined {
  try {
    return readFileSync(path, "utf8");
  } catch {
    return undefined;
  }
}

/** `fetch` would quote a malformed header in its error. */
function checked(text: string | undefined, source: string): HubToken | undefined {
  const value = text?.trim();
  if (!value) return undefined;
  if (/^[!-~]+$/.test(value)) return { value, source };
  throw new Failure(
    "usage",
    `The Hub token in ${source} has characters that no token has. Correct or remove it, and run \`hf auth login\`.`,
  );
}
