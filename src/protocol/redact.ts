// Hides tokens, keys and passwords in text. `python/ulpscope/core/redact.py` has the same rule, and
// `test/fixtures/protocol/secrets.json` holds both to the same answers.

export const HIDDEN = "(hidden)";

/** The fields of events that can quote the user's text. The others are ids and numbers. */
const TEXT_FIELDS = new Set(["message", "fix", "error", "report", "consequences", "path"]);

// These match the end of a name, once its words are in lower case and joined by underscores.
const PASSWORD =
  /(password|passwd|passphrase|(^|_)(secrets?|credentials?|authorization|cookie|signature|sig))$|(^|_)(db|smtp|ftp|proxy|user|admin)_(pass|pwd)$|(^|_)(hf|http|basic)_auth$|(^|_)(api|access|secret|private|auth|account|licen[cs]e|signing|encryption|subscription|wandb|comet|neptune|openai|anthropic|hf|aws)_?keys?(_id)?$/;
const TOKEN = /(^|_)(auth|access|api|hf)?token$/;
const VOCABULARY_TOKEN =
  /(^|_)(pad|bos|eos|eod|eot|unk|sep|cls|mask|blank|special|start|end|stop|prefix|suffix|image|video|audio|delimiter|placeholder|next|last|first|per)_token$/;
const KEY = /(^|_)key$/;
const ONLY_IN_URLS = /(^|_)(sig|signature)$/;

const EMPTY = /^(|none|null|true|false|\{\}|\[\]|\(hidden.*)$/i;
const NO_TOKEN = /^(-?\d{1,7}(\.\d+)?|<.*>|\[[A-Z]+\])$/;
const RANDOM = /^(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z0-9]{16})[\w+/=-]+$/;
const WORD = /^[A-Za-z]?[a-z]{0,11}\.?$/;

const NAME =
  /(?<![\w.-])(--?)?([A-Za-z_][\w.-]{0,200})(?:\\?["'])?(?:([ \t]*[=:](?![=:])[ \t]*)|,[ \t]*|[ \t]+)/g;
const VALUE =
  /b?\\"(.*?)(?:\\"|$)|b?"((?:\\.|[^"\\\n])*)|b?'((?:\\.|[^'\\\n])*)|(?:(?:Bearer|Basic|Token|token) +)?(?!--|\{|\((?!hidden))([^\s"']*[^\s"',;)\]}\\])/dmy;
/** The first group of each is a secret, whatever name it has. */
const SHAPES = [
  /[a-z0-9]:\/+[^\s/:@"']{0,256}:(?!\d+[/?#]|\(hidden\))([^\s@"']{1,256}(?:@[^\s/@"']*)*)(?=@|…$)/dg,
  /https?:\/+([\w-]{16,256})@/dg,
  /(?<![\w-])(?:-u|--user|--auth)[\s"',=]{1,6}[^\s"':]{1,64}:(?![/\\\d(])([^\s"']+)/dg,
  /(?<![\w-])--(?:pass|pwd)[\s"',=]{1,6}(?![-(\d])([^\s"']{6,})/dg,
  /;P(?:wd|WD)=(?!\()([^\s"';]+)/dg,
  /\bBearer +([\w.~+/=-]{12,})/dg,
  /(?<![A-Za-z0-9])((?:hf_|gh[pousr]_)[A-Za-z0-9]{20,}|(?:AKIA|ASIA)[A-Z0-9]{16})/dg,
  /(?<![\w-])((?:github_pat_|glpat-|wandb_v1_|xox[abprs]-|sk-|AIza)[\w-]{20,})/dg,
  /(?<![\w-])(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)/dg,
  /PRIVATE KEY-----((?:[A-Za-z0-9+/=\s]|\\n){16,})/dg,
];

type Span = [start: number, end: number];

/** The text with each secret that the rule finds replaced. */
export function redact(text: string): string {
  let [redacted, done] = ["", 0];
  for (const [start, end] of [...spansIn(text)].sort((a, b) => a[0] - b[0])) {
    if (start >= done) redacted += text.slice(done, start) + HIDDEN;
    done = Math.max(done, end);
  }
  return redacted + text.slice(done);
}

/** A copy of an event in which the free text is redacted. */
export function redactFields<Value>(value: Value, key = ""): Value {
  if (typeof value === "string") return (TEXT_FIELDS.has(key) ? redact(value) : value) as Value;
  if (Array.isArray(value)) return value.map((item) => redactFields(item, key)) as Value;
  if (typeof value !== "object" || value === null) return value;
  const fields = Object.entries(value).map(([name, item]) => [name, redactFields(item, name)]);
  return Object.fromEntries(fields);
}

/** Redacts a checkpoint's metadata, whose names are paths such as `args.wandb.key`. */
export function redactSettings(settings: ReadonlyMap<string, string>): Map<string, string> {
  const redacted = new Map<string, string>();
  let previous = "";
  for (const [name, value] of settings) {
    // A secret may be a whole group, or be wrapped as OmegaConf wraps its values.
    const names = [...name.matchAll(/\.|$/g)].map(({ index }) => name.slice(0, index));
    // A saved command line may be listed one argument at a time.
    if (/^--?[\w.-]+$/.test(previous) && /\.\d+$/.test(name) && !value.startsWith("--")) {
      names.push(previous);
    }
    redacted.set(name, names.some((it) => isSecret(it, value)) ? HIDDEN : redact(value));
    previous = value;
  }
  return redacted;
}

/** Whether a setting of this name and value is a secret. */
export function isSecret(name: string, value: string): boolean {
  const words = wordsOf(name);
  if (EMPTY.test(value) || ONLY_IN_URLS.test(words)) return false;
  if (TOKEN.test(words)) return !(VOCABULARY_TOKEN.test(words) || NO_TOKEN.test(value));
  return PASSWORD.test(words) || (KEY.test(words) && RANDOM.test(value));
}

function wordsOf(name: string): string {
  // Only the end of a name counts, and a damaged file may hold a very long one.
  return name
    .slice(-201)
    .replace(/(?<=[a-z0-9])(?=[A-Z])|[.-]/g, "_")
    .toLowerCase();
}

function* spansIn(text: string): Generator<Span> {
  for (const shape of SHAPES) {
    for (const { indices } of text.matchAll(shape)) yield indices?.[1] as Span;
  }
  for (const { 0: named, 1: dashes, 2: name = "", 3: separator, index } of text.matchAll(NAME)) {
    const words = wordsOf(name);
    const mayBeSecret = [PASSWORD, TOKEN, KEY].some((it) => it.test(words));
    VALUE.lastIndex = index + named.length;
    const found = mayBeSecret && (dashes || separator) && VALUE.exec(text);
    if (!found) continue;
    const group = found.findLastIndex((it) => it !== undefined);
    const [start = 0] = found.indices?.[group] ?? [];
    const isInUrl = ["?", "&"].includes(text[index - 1] ?? "");
    const [value = ""] = isInUrl ? (found[group] ?? "").split("&") : [found[group]];
    // In "Invalid token: please log in", the colon is punctuation.
    const isProse = group === 4 && separator === ": " && WORD.test(value);
    const isSigned = isInUrl && ONLY_IN_URLS.test(words) && !EMPTY.test(value);
    if (isSigned || (isSecret(name, value) && !(isProse && TOKEN.test(words)))) {
      yield [start, start + value.length];
    }
  }
}
