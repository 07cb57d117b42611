// biome-ignore-all lint/suspicious/noControlCharactersInRegex: magic numbers are binary.
import { Failure } from "../failure";
import type { Checkpoint } from "./checkpoint";
import { readSafetensors, startsLikeSafetensors } from "./safetensors";
import { type ByteSource, readBytes } from "./source";
import { type Archive, readPickleArchive, readZipArchive } from "./torch/archive";
import { contentsOf } from "./torch/contents";

// A safetensors header of 640 bytes starts like a pickle, but goes on with a zero.
const PICKLE = /^\x80[\x02-\x05][^\0]/;
const JSON_OBJECT =
  /^((\xef\xbb\xbf)?\s*\{\s*["}]|(\xff\xfe|\xfe\xff)[\s\0]*\{|\0?\{\0([^\0]\0){3})/;

/** By how a file begins, because extensions lie. */
const READERS: [signature: RegExp, read: (source: ByteSource) => Checkpoint][] = [
  [/^PK\x03\x04/, (source) => contentsOf(readZipArchive(source))],
  [PICKLE, (source) => contentsOf(readPickleArchive(source))],
];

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
  [
    JSON_OBJECT,
    "unsupported",
    "is JSON, but no index of tensors. Open the folder that holds it, or a file of weights.",
  ],
];

const HEAD_BYTES = 256;

/** One file by itself, its tensors in the order that it has them. */
export function readFile(source: ByteSource): Checkpoint {
  const head = refuseOthers(source);
  // What nothing claims may be damaged safetensors, and that reader can say how.
  const read = READERS.find(([signature]) => signature.test(head))?.[1] ?? readSafetensors;
  return read(source);
}

export function readArchive(source: ByteSource): Archive {
  return PICKLE.test(refuseOthers(source)) ? readPickleArchive(source) : readZipArchive(source);
}

export function isJson(source: ByteSource): boolean {
  return JSON_OBJECT.test(signatureOf(source));
}

/** Throws for what is known to be no checkpoint. Otherwise gives the file's signature. */
function refuseOthers(source: ByteSource): string {
  const head = signatureOf(source);
  for (const [signature, code, explanation] of REFUSED) {
    if (signature.test(head)) throw new Failure(code, `${source.name} ${explanation}`);
  }
  return head;
}

function signatureOf(source: ByteSource): string {
  const head = String.fromCharCode(...readBytes(source, 0, Math.min(HEAD_BYTES, source.size)));
  // It has no magic number, and its header's length can spell any other.
  return startsLikeSafetensors(head) ? "safetensors" : head;
}
