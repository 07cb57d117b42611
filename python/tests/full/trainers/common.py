"""What the trainers share: the planted fault, a tiny language, and a log of their own numbers."""

import json
import os

import torch

STEPS = 4
FAULT = os.environ.get("FAULT")  # "1" for a blank token, or a phase for `spoil`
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
    return x * (x * 0 + float(fault != "backward")).sqrt()  # in backward


def log(step, loss, norm):
    LOGGED.append(step)
    with open(f"log-{os.environ.get('RANK', 0)}.jsonl", "a") as file:
        print(json.dumps({"step": step, "loss": float(loss), "norm": float(norm)}), file=file)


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
