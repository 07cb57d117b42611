// `postMessage` goes through JSON, which turns NaN and the infinities into null. They are boxed
// here and not spelled as strings, because a tensor may well be named "NaN".

export function encodeForPage(message: unknown): string {
  return JSON.stringify(message, (_key, item) =>
    typeof item === "number" && !Number.isFinite(item) ? { $nonFinite: String(item) } : item,
  );
}

export function decodeInPage<Message>(text: string): Message {
  return JSON.parse(text, (_key, item) => (item?.$nonFinite ? Number(item.$nonFinite) : item));
}

/** What any page posts when it gains the focus. Its own messages are objects. */
export const FOCUSED = "focused";
