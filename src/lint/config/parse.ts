import { type Node as JsonNode, parseTree } from "jsonc-parser";
import { isMap, isNode, isScalar, parseDocument } from "yaml";
import type { Span } from "../rule";
import type { ConfigNode } from "./tree";

/** DeepSpeed reads Hjson, so comments and trailing commas are allowed. */
export function parseJson(text: string): ConfigNode | undefined {
  const convert = (node: JsonNode, path: string[], key?: JsonNode): ConfigNode => {
    const properties = node.type === "object" ? (node.children ?? []) : [];
    const entries = properties.flatMap(({ children: [name, value] = [] }): Entry[] =>
      name && value ? [[name.value, convert(value, [...path, name.value], name)]] : [],
    );
    const spanOf = ({ offset, length }: JsonNode) => ({ from: offset, to: offset + length });
    return configNode(spanOf(node), spanOf(key ?? node), path, node.value, entries);
  };
  const root = parseTree(text.replace(/^\uFEFF/, " "), [], { allowTrailingComma: true });
  return root && convert(root, []);
}

/** As YAML 1.1, which is what PyYAML reads: a bare `no` is false. */
export function parseYaml(text: string): ConfigNode | undefined {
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
  const { contents } = parseDocument(text.replace(/\r(?!\n)/g, "\n"), {
    version: "1.1",
    uniqueKeys: false,
  });
  return isMap(contents) ? convert(contents, [], contents) : undefined;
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
