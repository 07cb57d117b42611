// biome-ignore-all lint/suspicious/noControlCharactersInRegex: magic numbers are binary.
import { Failure } from "../failure";
import type { Checkpoint } from "./checkpoint";
import { readSafetensors, startsLikeSafetensors } from "./safetensors";
import { type ByteSource, readBytes } from "./source";
import { type Archive, readPickleArchive, readZipArchive } from "./torch/archive";
import { contentsOf } from "./torch/contents";

const SIGNATURES = {
  zip: /^PK\x03\x04/,
  // A safetensors header of 640 bytes starts like a pickle, but goes on with a zero.
  pickle: /^\x80[\x02-\x05][^\0]/,
  json: /^((\xef\xbb\xbf)?\s*\{\s*["}]|\xff\xfe[\s\0]*\{)/,
};

const REFUSED: [signature: RegExp, code: string, explanation: string][] = [
  [
    /^$/,
    "empty-file",
    "is empty. Its save or download may have just begun, or failed on a full disk. Wait, or write it again.",
  ],
  [
    /^version https:\/\/git-lfs/,
    "git-lfs-pointer",
    "is a Git LFS pointer, not the checkpoint itself. Run `git lfs pull` in its repository.",
  ],
  [
    /^(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)/i,
    "html-page",
    "is a web page, such as a sign-in or error page, saved in place of the checkpoint. Download it again from the raw file's address.",
  ],
  [
    /^GGUF/,
    "unsupported",
    "is a GGUF file, which no trainer writes. Open the checkpoint that it was converted from.",
  ],
  [
    /^(\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY)/,
    "unsupported",
    "is compressed, and so cannot be read by range. Unpack it, and open what is inside.",
  ],
];

const HEAD_BYTES = 256;

export type FileKind = "safetensors" | keyof typeof SIGNATURES;

/** By content, because extensions lie. Refuses what is known to be no checkpoint. */
export function kindOf(source: ByteSource): FileKind {
  const head = String.fromCharCode(...readBytes(source, 0, Math.min(HEAD_BYTES, source.size)));
  // Safetensors goes first: it has no magic number, and its header's length can spell any other.
  if (startsLikeSafetensors(head)) return "safetensors";
  for (const [signature, code, explanation] of REFUSED) {
    if (signature.test(head)) throw new Failure(code, `${source.name} ${explanation}`);
  }
  const kinds = Object.keys(SIGNATURES) as (keyof typeof SIGNATURES)[];
  // What nothing claims may be damaged safetensors, and that reader can say how.
  return kinds.find((kind) => SIGNATURES[kind].test(head)) ?? "safetensors";
}

/** One file by itself, its tensors in the order that it has them. */
export function readFile(source: ByteSource): Checkpoint {
  const kind = kindOf(source);
  if (kind === "json") {
    throw new Failure(
      "unsupported",
      `${source.name} is JSON, but no index of tensors. Open the folder that holds it, or a file of weights.`,
    );
  }
  return kind === "safetensors" ? readSafetensors(source) : contentsOf(readArchive(source));
}

export function readArchive(source: ByteSource): Archive {
  return kindOf(source) === "pickle" ? readPickleArchive(source) : readZipArchive(source);
}
