/** Text whose long layer names and paths wrap after a dot or a slash, and not inside a word. */
export function Breakable({ text }: { text: string }) {
  return <>{text.split(/(?<=[./\\])/).flatMap((part, at) => [part, <wbr key={at} />])}</>;
}
