import { useEffect, useMemo, useState } from "preact/hooks";
import type { PageRequest, RunHeading } from "../../src/run/pages";
import { connectToHost } from "./host";

export type Ask = (request: PageRequest) => void;

/** What the component of a run page's tab is given. */
export interface TabProps<Content> {
  run: RunHeading;
  content: Content;
  ask: Ask;
}

/** The page's end of `follow` in the extension. The content is undefined until it first comes. */
export function useRunPage<Content>(): [Content | undefined, Ask] {
  const host = useMemo(() => connectToHost<Content, PageRequest>(), []);
  const [content, setContent] = useState<Content>();
  useEffect(() => {
    const stopListening = host.listen(setContent);
    host.post({ type: "ready" });
    return stopListening;
  }, [host]);
  return [content, host.post];
}
