"""Hides tokens, keys and passwords in text that the probe records, sends or prints.

`src/protocol/redact.ts` has the same rule, and `test/fixtures/protocol/secrets.json` tests both.
Only the probe can also hide the values that its own process was started with.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

HIDDEN = "(hidden)"
KNOWN: set[str] = set()  # secrets that the probe itself was given

# The fields of events and replies that can quote the user's text. The others are ids and numbers.
_TEXT_FIELDS = frozenset({"message", "fix", "error", "report", "consequences"})
_SHORTEST_KNOWN = 6  # A shorter value would match ordinary words and numbers.


def _regex(pattern: str, flags: int = 0) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII | flags)


# These match the end of a name, once its words are in lower case and joined by underscores.
_PASSWORD = _regex(
    r"(password|passwd|passphrase|(^|_)(secrets?|credentials?|authorization|cookie|signature|sig))$"
    r"|(^|_)(db|smtp|ftp|proxy|user|admin)_(pass|pwd)$|(^|_)(hf|http|basic)_auth$"
    r"|(^|_)(api|access|secret|private|auth|account|licen[cs]e|signing|encryption|subscription"
    r"|wandb|comet|neptune|openai|anthropic|hf|aws)_?keys?(_id)?$"
)
_TOKEN = _regex(r"(^|_)(auth|access|api|hf)?token$")
_VOCABULARY_TOKEN = _regex(
    r"(^|_)(pad|bos|eos|eod|eot|unk|sep|cls|mask|blank|special|start|end|stop|prefix|suffix|image"
    r"|video|audio|delimiter|placeholder|next|last|first|per)_token$"
)
_KEY = _regex(r"(^|_)key$")
_ONLY_IN_URLS = _regex(r"(^|_)(sig|signature)$")

_EMPTY = _regex(r"|none|null|true|false|\{\}|\[\]|\(hidden.*", re.IGNORECASE)
_NO_TOKEN = _regex(r"-?\d{1,7}(\.\d+)?|<.*>|\[[A-Z]+\]")
_RANDOM = _regex(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z0-9]{16})[\w+/=-]+")
_WORD = _regex(r"[A-Za-z]?[a-z]{0,11}\.?")

_NAME = _regex(
    r"(?<![\w.-])(--?)?([A-Za-z_][\w.-]{0,200})(?:\\?[\"'])?"
    r"(?:([ \t]*[=:](?![=:])[ \t]*)|,[ \t]*|[ \t]+)"
)
_VALUE = _regex(
    r"b?\\\"(.*?)(?:\\\"|$)|b?\"((?:\\.|[^\"\\\n])*)|b?'((?:\\.|[^'\\\n])*)"
    r"|(?:(?:Bearer|Basic|Token|token) +)?(?!--|\{|\((?!hidden))([^\s\"']*[^\s\"',;)\]}\\])",
    re.MULTILINE,
)
# The first group of each is a secret, whatever name it has.
_SHAPES = [
    _regex(pattern)
    for pattern in (
        r"[a-z0-9]:/+[^\s/:@\"']{0,256}:(?!\d+[/?#]|\(hidden\))([^\s@\"']{1,256}(?:@[^\s/@\"']*)*)"
        r"(?=@|…$)",
        r"https?:/+([\w-]{16,256})@",
        r"(?<![\w-])(?:-u|--user|--auth)[\s\"',=]{1,6}[^\s\"':]{1,64}:(?![/\\\d(])([^\s\"']+)",
        r"(?<![\w-])--(?:pass|pwd)[\s\"',=]{1,6}(?![-(\d])([^\s\"']{6,})",
        r";P(?:wd|WD)=(?!\()([^\s\"';]+)",
        r"\bBearer +([\w.~+/=-]{12,})",
        r"(?<![A-Za-z0-9])((?:hf_|gh[pousr]_)[A-Za-z0-9]{20,}|(?:AKIA|ASIA)[A-Z0-9]{16})",
        r"(?<![\w-])((?:github_pat_|glpat-|wandb_v1_|xox[abprs]-|sk-|AIza)[\w-]{20,})",
        r"(?<![\w-])(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
        r"PRIVATE KEY-----((?:[A-Za-z0-9+/=\s]|\\n){16,})",
    )
]


def redact(text: str) -> str:
    """Returns the text with its secrets hidden, those of this process's command line included."""
    return hide(text, KNOWN | secrets_among(sys.argv, _environment()))


def redact_fields(value: Any, key: str = "") -> Any:
    """Returns a copy of an event or a reply in which the free text is redacted."""
    if isinstance(value, dict):
        return {name: redact_fields(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_fields(item, key) for item in value]
    if isinstance(value, str) and key in _TEXT_FIELDS:
        return redact(value)
    # A path may be a URL. It must still open if a password happens to be a folder's name too.
    return hide(value) if isinstance(value, str) and key == "path" else value


def hide(text: str, known: Iterable[str] = ()) -> str:
    """Replaces each secret that the rule finds, and each of the `known` values."""
    spans = list(_spans(text))
    for secret in known:
        spans += [found.span() for found in re.finditer(re.escape(secret), text)]
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join(parts) + text[done:]


def secrets_among(arguments: Sequence[object], environment: Mapping[str, str]) -> set[str]:
    """Returns the secret values in a command line and an environment."""
    words = [word for word in arguments if isinstance(word, str)]
    named = [
        *((flag, value) for flag, value in pairwise(words) if flag[:1] == "-"),
        *(word.partition("=")[::2] for word in words),
        *environment.items(),
    ]
    found = {value for name, value in named if value[:2] != "--" and is_secret(name, value)}
    for text in (*words, *(value for value in environment.values() if "://" in value)):
        found.update(text[start:end] for start, end in _spans(text))
    return {value for value in found if len(value) >= _SHORTEST_KNOWN}


def is_secret(name: str, value: str) -> bool:
    """Returns whether a setting of this name and value is a secret."""
    words = _words(name)
    if _EMPTY.fullmatch(value) or _ONLY_IN_URLS.search(words):
        return False
    if _TOKEN.search(words):
        return not (_VOCABULARY_TOKEN.search(words) or _NO_TOKEN.fullmatch(value))
    return bool(_PASSWORD.search(words) or (_KEY.search(words) and _RANDOM.fullmatch(value)))


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[.-]", "_", name).lower()


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for shape in _SHAPES:
        yield from (found.span(1) for found in shape.finditer(text))
    for named in _NAME.finditer(text):
        dashes, name, separator = named.groups()
        words = _words(name)
        may_be_secret = any(it.search(words) for it in (_PASSWORD, _TOKEN, _KEY))
        found = may_be_secret and (dashes or separator) and _VALUE.match(text, named.end())
        if not found:
            continue
        group = found.lastindex or 0
        start, value = found.start(group), found[group]
        is_in_url = text[named.start() - 1 : named.start()] in ("?", "&")
        if is_in_url:
            value = value.partition("&")[0]
        # In "Invalid token: please log in", the colon is punctuation.
        is_prose = group == 4 and separator == ": " and _WORD.fullmatch(value)
        is_signed = is_in_url and _ONLY_IN_URLS.search(words) and not _EMPTY.fullmatch(value)
        if is_signed or (is_secret(name, value) and not (is_prose and _TOKEN.search(words))):
            yield start, start + len(value)


def _environment() -> Mapping[str, str]:
    with contextlib.suppress(KeyError, RuntimeError):  # Another thread is changing it.
        return dict(os.environ)
    return {}
