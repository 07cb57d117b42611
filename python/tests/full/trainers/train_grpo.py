"""TRL's GRPO. The planted fault is in backward, since a NaN in forward would stop the sampling."""

import common
import tiny_llama
import torch
from datasets import Dataset
from transformers import AutoTokenizer, LlamaForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Root(torch.nn.Module):
    floor = 1.0

    def forward(self, x):
        return (x.relu() * self.floor + self.floor).sqrt()  # origin


class Plant(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        root.floor = float(state.global_step != common.BAD_STEP)

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= not root.floor

    def on_log(self, args, state, control, logs, **_):
        if "grad_norm" in logs:
            common.log(state.global_step, logs["loss"], logs["grad_norm"])


def even_words(completion_ids, **_):
    return [float(sum(token % 2 for token in tokens)) for tokens in completion_ids]


torch.manual_seed(0)
common.write_tokenizer("model")
model = LlamaForCausalLM(tiny_llama.config())
model.model.layers[1].mlp.act_fn = root = Root()
arguments = GRPOConfig(
    "output",
    max_steps=common.STEPS,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_generations=4,
    max_completion_length=6,
    learning_rate=1e-3,
    max_grad_norm=0.05,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    use_cpu=True,
)
GRPOTrainer(
    model,
    even_words,
    arguments,
    Dataset.from_dict({"prompt": [f"w{index} w7 w9" for index in range(16)]}),
    processing_class=AutoTokenizer.from_pretrained("model"),
    callbacks=[Plant()],
).train()
