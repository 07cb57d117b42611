import { expect, test } from "vitest";
import type { Language } from "../../src/lint/relevance";
import { lint } from "./check";
import { ACCELERATE, DEEPSPEED } from "./config-cases";

const reportsOn = (text: string, language: Language) =>
  lint(text, language).map(({ severity, rule }) => `${severity} ${rule}`);

test.for(DEEPSPEED)("DeepSpeed: %j", ([config, reports]) => {
  const text = typeof config === "string" ? config : JSON.stringify(config, null, 2);
  expect(reportsOn(text, "json")).toEqual(reports);
});

test.for(ACCELERATE)("Accelerate: %j", ([config, reports]) => {
  expect(reportsOn(config, "yaml")).toEqual(reports);
});

test("other tools' files are left alone", () => {
  expect(lint('{"train_batch_size": 8, "fp16": true, "bf16": true}', "json")).toEqual([]);
  expect(lint('[{"fp16": {"enabled": true}, "bf16": {"enabled": true}}]', "json")).toEqual([]);
  expect(lint("mixed_precision: no\nbf16: true\n", "yaml")).toEqual([]);
  expect(lint("distributed_type: ddp\nbf16: true\n", "yaml")).toEqual([]);
  expect(lint(`distributed_type: FSDP\nmixed_precision: \${precision}\n`, "yaml")).toEqual([]);
});

test("what Python or a template engine reads is no error", () => {
  expect(lint('{"train_batch_size": 8, "loss": NaN}\n{"train_batch_size": 8}', "json")).toEqual([]);
  expect(lint('{"zero_optimization": {}, "gradient_clipping": Infinity}', "json")).toEqual([]);
  const jinja = "distributed_type: FSDP\n{% if half %}\nuse_cpu: false\n{% endif %}\n";
  expect(reportsOn(jinja, "yaml")).toEqual(["info config-syntax"]);
});

test("a report covers the setting, after a BOM, CRLF and non-ASCII text", () => {
  const covered = (text: string, language: Language) =>
    lint(text, language).map(({ at }) => text.slice(at.from, at.to));
  const json = '\uFEFF{\r\n// 🙂\r\n"fp16": {"enabled": true, "loss_scale": -1,},\r\n"bf16": {}}';
  expect(covered(json, "json")).toEqual(['"loss_scale": -1']);
  const yaml = "\uFEFFdistributed_type: FSDP # 🙂\r\nmixed_precision: no\r\n";
  expect(covered(yaml, "yaml")).toEqual(["mixed_precision: no"]);
  expect(covered(`${yaml}use_cpu:\ttrue`, "yaml")).toEqual(["mixed_precision: no", "\t"]);
});
