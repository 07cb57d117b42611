// Names, paths and messages come from the user's files. These keep them text wherever VS Code
// would read markup.

export { markdownText } from "../protocol/markdown";

/** For the status bar and quick picks, which draw `$(name)` as an icon. */
export function iconFreeText(text: string): string {
  return text.replaceAll("$(", "\\$(");
}

/** A notification turns `[label](command:…)` into a link, and has no escape for it. */
export function linkFreeText(text: string): string {
  return text.replaceAll("](", "]\u200b(");
}
