import * as v from "valibot";

const On = v.fallback(v.boolean(), true);

function section<const Entries extends v.ObjectEntries>(entries: Entries) {
  const schema = v.object(entries);
  return v.fallback(schema, () => v.parse(schema, {}));
}

/** The `ulpscope` section of the editor's settings. A missing or mistyped one has its default. */
const SettingsSchema = section({
  lint: section({ enabled: On, ignore: v.fallback(v.array(v.string()), () => []) }),
  source: section({ inlayHints: On, codeLens: On, floatHover: On }),
});
export type Settings = v.InferOutput<typeof SettingsSchema>;

export function readSettings(given: unknown): Settings {
  return v.parse(SettingsSchema, given);
}

export interface InitializationOptions {
  settings?: unknown;
  /** The client is our extension: it sends the run, and has the commands that lenses call. */
  isExtension?: boolean;
  /** For other editors: the run to show, in place of the newest under `.ulpscope/runs`. */
  runDir?: string;
}
