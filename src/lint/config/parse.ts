import { type Node as JsonNode, type ParseError, parseTree } from "jsonc-parser";
import { isMap, isNode, isScalar, parseDocument } from "yaml";
import type { Span } from "../rule";
import { jsonFault, type SyntaxFault, yamlFault } from "./syntax";
import type { ConfigNode } from "./tree";

/** With a fault, `root` is what could be made out in spite of it. */
export interface ParsedConfig {
  root?: ConfigNode;
  fault?: SyntaxFault;
}

/** Python reads and writes these as numbers. */
const NON_FINITE = /(?:NaN|-?Infinity)(?=\s*[,}\]])/g;

/** DeepSpeed reads Hjson, so comments and trailing commas are allowed. */
export function parseJson(text: string): ParsedConfig {
  const convert = (node: JsonNode, path: string[], key?: JsonNode): ConfigNode => {
    const properties = node.type === "object" ? (node.children ?? []) : [];
    const entries = properties.flatMap(({ children: [name, value] = [] }): Entry[] =>
      name && value ? [[name.value, convert(value, [...path, name.value], name)]] : [],
    );
    const spanOf = ({ offset, length }: JsonNode) => ({ from: offset, to: offset + length });
    return configNode(spanOf(node), spanOf(key ?? node), path, node.value, entries);
  };
  // An empty list takes their place: it has no value for a rule to judge, and keeps the offsets.
  const json = text.replace(/^\uFEFF/, " ").replace(NON_FINITE, (it) => "[]".padEnd(it.length));
  const errors: ParseError[] = [];
  const root = parseTree(json, errors, { allowTrailingComma: true });
  return { root: root && convert(root, []), fault: jsonFault(json, errors) };
}

/** As YAML 1.1, which is what PyYAML reads: a bare `no` is false. */
export function parseYaml(text: string): ParsedConfig {
  const spanOf = (node: unknown) => {
    const [from = 0, to = 0] = (isNode(node) && node.range) || [];
    return { from, to };
  };
  const convert = (node: unknown, path: string[], key: unknown): ConfigNode => {
    const entries = (isMap(node) ? node.items : []).map((pair): Entry => {
      const name = String(isScalar(pair.key) ? pair.key.source : "");
      return [name, convert(pair.value, [...path, name], pair.key)];
    });
    const value = isScalar(node) ? (node.value as ConfigNode["value"]) : undefined;
    return configNode(spanOf(node ?? key), spanOf(key), path, value, entries);
  };
  // PyYAML takes a lone CR for a line break.
  const yaml = text.replace(/\r(?!\n)/g, "\n");
  const document = parseDocument(yaml, { version: "1.1", uniqueKeys: false, prettyErrors: false });
  const { contents } = document;
  const root = isMap(contents) ? convert(contents, [], contents) : undefined;
  return { root, fault: yamlFault(yaml, document) };
}

type Entry = [string, ConfigNode];

function configNode(
  span: Span,
  key: Span,
  path: string[],
  value: ConfigNode["value"],
  entries: Entry[],
): ConfigNode {
  const at = value === undefined ? key : { from: key.from, to: span.to };
  return { ...span, at, path: path.join("."), value, entries: new Map(entries) };
}
