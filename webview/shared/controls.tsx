// The only importer of the toolkit, which is no longer maintained: replace it here.
import {
  provideVSCodeDesignSystem,
  vsCodeButton,
  vsCodeProgressRing,
  vsCodeTextField,
} from "@vscode/webview-ui-toolkit";
import { type ComponentChildren, h } from "preact";

provideVSCodeDesignSystem().register(vsCodeButton(), vsCodeProgressRing(), vsCodeTextField());

interface ButtonProps {
  onClick: () => void;
  appearance?: "primary" | "secondary";
  disabled?: boolean;
  children: ComponentChildren;
}

export function Button(props: ButtonProps) {
  return h("vscode-button", props);
}

export function Spinner() {
  return h("vscode-progress-ring", null);
}

interface TextFieldProps {
  label: string;
  value: string;
  onChange: (value: string) => void;
}

export function TextField({ label, value, onChange }: TextFieldProps) {
  return h("vscode-text-field", {
    "aria-label": label,
    placeholder: label,
    value,
    onInput: (event: Event) => onChange((event.target as HTMLInputElement).value),
  });
}
