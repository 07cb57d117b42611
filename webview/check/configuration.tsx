import { useState } from "preact/hooks";
import { Button } from "../shared/controls";

export function Configuration({ code, copy }: { code: string; copy(text: string): void }) {
  const [copied, setCopied] = useState<string>();
  const onClick = () => {
    copy(code);
    setCopied(code);
  };
  return (
    <section class="configuration" aria-label="torchao configuration">
      <pre>
        <code>{code}</code>
      </pre>
      <Button appearance="secondary" onClick={onClick}>
        {copied === code ? "Copied" : "Copy"}
      </Button>
    </section>
  );
}
