// A bundle of its own, dist/hub.js: it would be a third of what every start-up has to parse.
export { parseSafetensorsMetadata } from "@huggingface/hub";
