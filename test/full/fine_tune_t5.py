"""Fine-tunes flan-t5-small under Trainer, on a CPU, by the code path that a GPU would take.

Usage: fine_tune_t5.py fp16|bf16 STEPS. It resumes from the newest checkpoint in `out-<precision>`.
It writes what plain torch says of each step to `steps-<precision>.jsonl`.
"""

import json
import os
import sys

import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

NAME = "google/flan-t5-small"
PAIRS = [
    ("The house is wonderful.", "Das Haus ist wunderbar."),
    ("How old are you?", "Wie alt bist du?"),
    ("I like to read books.", "Ich lese gern Bücher."),
    ("The weather is cold today.", "Das Wetter ist heute kalt."),
    ("We are going to the station.", "Wir gehen zum Bahnhof."),
    ("My brother has a dog.", "Mein Bruder hat einen Hund."),
    ("She drinks water.", "Sie trinkt Wasser."),
    ("Where is the school?", "Wo ist die Schule?"),
]


def multiply_through_float32() -> torch.library.Library:
    """As tensor cores do. Without 16-bit instructions, torch's own products are very slow."""
    library = torch.library.Library("aten", "IMPL")
    for name, product in [("mm", torch.mm), ("bmm", torch.bmm)]:

        def kernel(left, right, product=product):
            wide = torch.empty(*left.shape[:-1], right.shape[-1])
            return product(left.float(), right.float(), out=wide).to(left.dtype)

        library.impl(name, kernel, "CPU")
    return library


class Log(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            with open(f"steps-{precision}.jsonl", "a") as file:
                row = {"step": state.global_step - 1, **logs}
                print(json.dumps({key: str(value) for key, value in row.items()}), file=file)


precision, steps = sys.argv[1], int(sys.argv[2])
kernels = multiply_through_float32()  # T5 has no biases, and so no addmm
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSeq2SeqLM.from_pretrained(NAME)
rows = [
    tokenizer(f"translate English to German: {english}", text_target=german)
    for english, german in PAIRS
]
arguments = TrainingArguments(
    f"out-{precision}",
    use_cpu=True,
    bf16=precision == "bf16",
    per_device_train_batch_size=2,
    max_steps=steps,
    learning_rate=1e-4,
    lr_scheduler_type="constant",
    logging_steps=1,
    save_steps=3,
    save_total_limit=2,
    disable_tqdm=True,
)
collate = DataCollatorForSeq2Seq(tokenizer, model, pad_to_multiple_of=8)
trainer = Trainer(model, arguments, collate, rows, callbacks=[Log()])
if precision == "fp16":  # on a CPU, fp16=True would run float32 with no scaler
    trainer.accelerator.state._mixed_precision = "fp16"
    trainer.accelerator.native_amp = True
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
os.makedirs(arguments.output_dir, exist_ok=True)
trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir))
