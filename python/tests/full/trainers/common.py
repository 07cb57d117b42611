"""What the trainers share: the planted fault, a tiny language, and a log of their own numbers."""

import json
import os
import sys

import torch

STEPS = 4
FAULT = os.environ.get("FAULT")  # "1" for a blank token, or a phase or "silent" for `spoil`
# To compare a profile with a measured error, each layout gets the same weights and no dropout.
IS_COMPARED, IS_MEASURED = "COMPARED" in os.environ, os.environ.get("COMPARED") == "measured"
BAD_STEP = 2 if FAULT == "1" else None
WORDS = ["<pad>", "<s>", "</s>", "blank", *(f"w{index}" for index in range(60))]
LOGGED = []
BLANK = WORDS.index("blank")  # Its embedding is zero.


def unit_length(x, dim=-1):
    """Has no epsilon, so a blank image or token gives 0/0."""
    return x / x.square().sum(dim, keepdim=True).sqrt()  # origin


def spoil(x):
    """Fails inside a block, on the last rank's third step."""
    is_last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    fault = FAULT if is_last and len(LOGGED) == 2 else None
    x = x / float(fault != "forward")  # in forward
    x = (x + 100) - 100 if FAULT == "silent" else x  # cancels
    return x * (x * 0 + float(fault != "backward")).sqrt()  # in backward


def log(step, loss, norm):
    LOGGED.append(step)
    with open(f"log-{os.environ.get('RANK', 0)}.jsonl", "a") as file:
        print(json.dumps({"step": step, "loss": float(loss), "norm": float(norm)}), file=file)


def exit_with_error(model, in_float32, loss_of):
    """Writes the relative error of a model's gradients, as autograd alone gives it."""
    gradients = (torch.autograd.grad(loss_of(it), [*it.parameters()]) for it in (model, in_float32))
    low, wide = (torch.cat([it.float().flatten() for it in each]) for each in gradients)
    with open("error.json", "w") as file:
        json.dump(float((low - wide).norm() / wide.norm()), file)
    sys.exit()


def write_texts(path, words, bad_row):
    """Writes 64 texts of that many words. With a fault, one has the blank token."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(BLANK + 1, len(WORDS), (64, words), generator=generator)
    if BAD_STEP:
        rows[bad_row, 3] = BLANK
    with open(path, "w") as file:
        for row in rows.tolist():
            print(json.dumps({"text": " ".join(WORDS[it] for it in row)}), file=file)


def write_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(WORDS[:BLANK])
    os.makedirs(folder, exist_ok=True)
    tokenizer.save(f"{folder}/tokenizer.json")
    special = dict(zip(("pad_token", "bos_token", "eos_token"), WORDS, strict=False))
    with open(f"{folder}/tokenizer_config.json", "w") as file:
        json.dump({**special, "tokenizer_class": "PreTrainedTokenizerFast"}, file)
