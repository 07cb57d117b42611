// biome-ignore-all lint/suspicious/noControlCharactersInRegex: magic numbers are binary.
import { Failure } from "../failure";
import type { Checkpoint } from "./checkpoint";
import { readSafetensors, startsLikeSafetensors } from "./safetensors";
import { type ByteSource, readBytes } from "./source";

interface Kind {
  /** `head` is the file's first bytes, one character each. */
  matches(head: string): boolean;
  read(source: ByteSource): Checkpoint;
}

function refused(signature: RegExp, code: string, explanation: string): Kind {
  return {
    matches: (head) => signature.test(head),
    read({ name }) {
      throw new Failure(code, `${name} ${explanation}`);
    },
  };
}

const CONVERT =
  "Ulpscope reads only safetensors. Save the tensors with safetensors.torch.save_file and open that file.";

// Safetensors goes first: it has no magic number, and its header's length can spell any other.
const KINDS: Kind[] = [
  { matches: startsLikeSafetensors, read: readSafetensors },
  refused(
    /^$/,
    "empty-file",
    "is empty. Its save or download may have just begun, or failed on a full disk. Wait, or write it again.",
  ),
  refused(
    /^version https:\/\/git-lfs/,
    "git-lfs-pointer",
    "is a Git LFS pointer, not the checkpoint itself. Run `git lfs pull` in its repository.",
  ),
  refused(
    /^(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)/i,
    "html-page",
    "is a web page, such as a sign-in or error page, saved in place of the checkpoint. Download it again from the raw file's address.",
  ),
  refused(/^PK\x03\x04/, "unsupported", `is a zip archive, as torch.save writes. ${CONVERT}`),
  refused(
    /^\x80[\x02-\x05][^\0]/,
    "unsupported",
    `is a pickle, as older torch.save writes. ${CONVERT}`,
  ),
  refused(/^GGUF/, "unsupported", `is a GGUF file. ${CONVERT}`),
  refused(
    /^(\xef\xbb\xbf)?\s*\{\s*"/,
    "unsupported",
    "is JSON, not a checkpoint. If it is an index of shards, open one of the .safetensors files that it names.",
  ),
];

const HEAD_BYTES = 256;

/** Chooses the reader by content, because extensions lie. Tensors come sorted by name. */
export function openCheckpoint(source: ByteSource): Checkpoint {
  const head = String.fromCharCode(...readBytes(source, 0, Math.min(HEAD_BYTES, source.size)));
  // What nothing claims may be damaged safetensors, and that reader can say how.
  const read = KINDS.find((kind) => kind.matches(head))?.read ?? readSafetensors;
  const checkpoint = read(source);
  const { compare } = new Intl.Collator("en", { numeric: true });
  checkpoint.tensors.sort((a, b) => compare(a.name, b.name));
  return checkpoint;
}
