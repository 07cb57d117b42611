/** Keeps a name, path or message from the user's files text wherever Markdown is rendered. */
export function markdownText(text: string): string {
  return text.replace(/[!-/:-@[-`{-~]/g, "\\$&").replace(/\s*\n\s*/g, " ");
}
