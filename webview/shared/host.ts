import { decodeInPage, FOCUSED } from "../../src/protocol/page";

export interface Host<ToPage, FromPage> {
  post(message: FromPage): void;
  /** Returns the function that stops listening. */
  listen(onMessage: (message: ToPage) => void): () => void;
}

/** The page's end of `Page` in the extension. VS Code allows one call per page. */
export function connectToHost<ToPage, FromPage>(): Host<ToPage, FromPage> {
  const api = acquireVsCodeApi();
  window.addEventListener("focus", () => api.postMessage(FOCUSED));
  return {
    post: (message) => api.postMessage(message),
    listen(onMessage) {
      const listener = ({ data }: MessageEvent) => {
        if (typeof data === "string") onMessage(decodeInPage(data));
      };
      window.addEventListener("message", listener);
      return () => window.removeEventListener("message", listener);
    },
  };
}
