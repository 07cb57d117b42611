// Cheap tests on raw text. They decide whether to start the server and whether to parse a file, so
// they import nothing.

export type Language = "python" | "json" | "yaml";

const TRAINING_IMPORT =
  /^\uFEFF?[ \t]*(?:from|import)[ \t]+(?:[\w. \t]+,[ \t]*)*(?:torch|torchao|accelerate|transformer_engine)\b/m;

const SIGNS: Record<Language, RegExp> = {
  python: TRAINING_IMPORT,
  json: /\b(?:zero_optimization|train_batch_size|train_micro_batch_size_per_gpu)["':]|"(?:fp16|bf16|bfloat16)"\s*:\s*\{/,
  // Either key will do, since a mistake may hide the other. Indented ones are inside another tool's file.
  yaml: /^\uFEFF?\t*(?:distributed_type|compute_environment)[ \t]*:[ \t]*["']?[A-Z_]+\b/m,
};

/** Whether any rule could have something to say about this text. */
export function isRelevant(language: Language, text: string): boolean {
  return SIGNS[language].test(text);
}

/** From an editor's language id, or from a file's extension without the dot. */
export function languageOf(name: string): Language | undefined {
  if (name === "python" || name === "py") return "python";
  if (name === "json" || name === "jsonc") return "json";
  return name === "yaml" || name === "yml" ? "yaml" : undefined;
}
