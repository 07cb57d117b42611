import { describe, expect, test } from "vitest";
import type { Language } from "../../src/lint/relevance";
import { suppressingEdit } from "../../src/lint/suppression";
import { applied, dedent, IMPORTS, lint } from "./check";

const SETUP = `${IMPORTS}opt = torch.optim.SGD(params)\nscaler = torch.amp.GradScaler()\n`;

/** `diff` marks the lines that the fix removes with "-", and those that it adds with "+". */
function checkFix(diff: string, setup = SETUP, language: Language = "python"): void {
  const lines = dedent(diff.replace(/^ {4}/gm, "|")).split("\n");
  const side = (other: string) =>
    setup + lines.flatMap((line) => (line[1] === other ? [] : line.slice(2))).join("\n");
  for (const ending of ["\n", "\r\n"]) {
    const [before = "", after] = ["+", "-"].map((it) => side(it).replaceAll("\n", ending));
    const [hazard] = lint(before, language);
    const fixed = applied(before, hazard?.quickFix?.edits ?? []);
    expect(fixed).toBe(after);
    expect(lint(fixed, language)).toEqual([]);
  }
}

describe("quick fixes", () => {
  test("unscale before the clip", () =>
    checkFix(`
     for x in data:
         scaler.scale(loss).backward()
         if limit:
    +        scaler.unscale_(opt)
             norm = nn.utils.clip_grad_norm_(params, limit)
         scaler.step(opt)`));

  test("use Accelerate's clip", () =>
    checkFix(`
     from accelerate import Accelerator
     acc = Accelerator(mixed_precision="fp16")
     acc.backward(loss)
    -nn.utils.clip_grad_norm_(params, 1.0)
    +acc.clip_grad_norm_(params, 1.0)`));

  test("end the autocast block after a nested one, with its comments", () =>
    checkFix(`
     with torch.autocast("cpu"):
         if ready:
             loss = model(x)  # forward
    -    # backward
    -    loss.backward()
    +# backward
    +loss.backward()`));

  test("end the autocast block", () =>
    checkFix(`
     for x in data:
         with torch.autocast("cuda"):
             loss = model(x)
    -        scaler.scale(loss).backward()
    -        scaler.step(opt)
    +    scaler.scale(loss).backward()
    +    scaler.step(opt)
         scaler.update()`));

  test("save the scaler, on one line or on its own", () => {
    checkFix(`
     scaler.step(opt)
    -torch.save({"opt": opt.state_dict()}, path)
    +torch.save({"opt": opt.state_dict(), "scaler": scaler.state_dict()}, path)`);
    checkFix(`
     scaler.step(opt)
     state = {
         "opt": opt.state_dict(),
    +    "scaler": scaler.state_dict(),
     }
     torch.save(state, path)`);
  });

  test("take the mask constant from the dtype", () =>
    checkFix(`
     s = x.half()
    -s = s.masked_fill(mask, -1e9)
    +s = s.masked_fill(mask, torch.finfo(s.dtype).min)`));

  test("quote Accelerate's no", () =>
    checkFix(
      `
    -mixed_precision: no
    +mixed_precision: 'no'`,
      "distributed_type: FSDP\n",
      "yaml",
    ));

  test.for(
    Object.entries({
      "a clip that runs several times for one step": `
      for x in data:
          scaler.scale(loss).backward()
          nn.utils.clip_grad_norm_(params, 1.0)
          if ready:
              scaler.step(opt)`,
      "a clip on the line of its condition": `
      scaler.scale(loss).backward()
      if limit: nn.utils.clip_grad_norm_(params, 1.0)
      scaler.step(opt)`,
      "a block that goes on computing": `
      with torch.autocast("cuda", torch.bfloat16):
          loss = model(x)
          loss.backward()
          other = model(y)`,
      "a backward that holds the forward pass": `
      with torch.autocast("cuda", torch.bfloat16):
          opt.zero_grad()
          model(x).backward()`,
      "a block that also enters something else": `
      with torch.autocast("cuda", torch.bfloat16), model.no_sync():
          loss = model(x)
          loss.backward()`,
    }),
  )("none for %s", ([, code]) => {
    expect(lint(SETUP + dedent(code)).map(({ quickFix }) => quickFix)).toEqual([undefined]);
  });
});

describe("suppression", () => {
  const count = (code: string) => lint(`${IMPORTS}${code}\n`).length;
  const HAZARD = "y = x.half() + 1e-8";

  test("by a comment on the line, above it, or for the file", () => {
    expect(count(HAZARD)).toBe(1);
    expect(count(`${HAZARD}  # ulpscope: ignore`)).toBe(0);
    expect(count(`${HAZARD}  # noqa # ulpscope: ignore[mask-overflow, eps-underflow]`)).toBe(0);
    expect(count(`# ulpscope: ignore[eps-underflow]\r\n${HAZARD}\r\n${HAZARD}`)).toBe(1);
    expect(count(`${HAZARD}\n${HAZARD}\n# ulpscope: ignore-file[eps-underflow]`)).toBe(0);
  });

  test("not by another rule's name, another line's comment or a string", () => {
    expect(count(`${HAZARD}  # ulpscope: ignore[mask-overflow]`)).toBe(1);
    expect(count(`z = 1  # ulpscope: ignore\n${HAZARD}`)).toBe(1);
    expect(count(`${HAZARD}; s = "# ulpscope: ignore"`)).toBe(1);
  });

  test.for([HAZARD, `${HAZARD}  # ulpscope: ignore[other]`, "y = x.half() + \\\n  1e-8"])(
    "the offered comment silences %j",
    (code) => {
      const text = `${IMPORTS}${code}\n`;
      const edits = lint(text).flatMap(({ rule, at }) => suppressingEdit(text, rule, at) ?? []);
      expect(edits).toHaveLength(1);
      expect(lint(applied(text, edits))).toEqual([]);
    },
  );
});
