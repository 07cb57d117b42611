"""Has transformers quantize two small models with bitsandbytes, into the working folder."""

import bitsandbytes as bnb
import torch
import transformers
from quantized_answers import answer_errors

torch.manual_seed(0)
FORMS = {
    "int8": {"load_in_8bit": True},
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4_nested": {
        "load_in_4bit": True,
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_quant_storage": torch.bfloat16,
    },
}
MODELS = {
    # No block of 64 values divides a row of 160.
    "llama": transformers.LlamaConfig(
        hidden_size=160, intermediate_size=256, num_hidden_layers=1, num_attention_heads=2
    ),
    "gpt2": transformers.GPT2Config(n_layer=1, n_embd=128, n_head=2),
}


def real_weight(layer):
    if isinstance(layer, bnb.nn.Linear4bit):
        return bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)


for name, config in MODELS.items():
    config.vocab_size = 64
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(name)
    for form, options in FORMS.items():
        narrow = transformers.AutoModelForCausalLM.from_pretrained(
            name, quantization_config=transformers.BitsAndBytesConfig(**options), device_map="cpu"
        )
        narrow.save_pretrained(f"{name}_{form}")
        real = {
            f"{path}.weight": real_weight(layer).t() if name == "gpt2" else real_weight(layer)
            for path, layer in narrow.named_modules()
            if isinstance(layer, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt)
        }
        answer_errors(f"{name}_{form}", model.state_dict(), real)
