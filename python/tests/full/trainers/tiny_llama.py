"""A Llama with the planted fault. Run it to write a model and data for `trl sft`."""

import os
import shutil

import common
import torch
from transformers import LlamaConfig, LlamaForCausalLM


class Embedding(torch.nn.Embedding):
    def forward(self, tokens):
        return common.unit_length(super().forward(tokens))


class TinyLlama(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.post_init()


def config():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return LlamaConfig(vocab_size=len(common.WORDS), num_hidden_layers=2, **sizes, **tokens)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = TinyLlama(config())
    model.model.embed_tokens.weight.data[common.BLANK] = 0
    model.config.auto_map = {"AutoModelForCausalLM": "tiny_llama.TinyLlama"}
    model.save_pretrained("model")
    common.write_tokenizer("model")
    shutil.copy(__file__, "model")
    os.mkdir("data")
    common.write_texts("data/train.jsonl", words=12, bad_row=9)
