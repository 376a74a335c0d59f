#!/usr/bin/env python3
"""Print transformers' fp32 loss for a model folder on JSONL `text` records, to compare with `sheaf eval`.

As in Sheaf, each record runs alone, with no special token but the config's first end token, which is
appended. Needs torch and transformers. Prints one JSON line.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("model", type=Path, help="a Hugging Face folder")
    cli.add_argument("records", type=Path, help="a JSONL file with `text` on each line")
    args = cli.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = Tokenizer.from_file(str(args.model / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    end = model.config.get_text_config().eos_token_id
    end = end[0] if isinstance(end, list) else end

    total, targets = 0.0, 0
    with args.records.open(encoding="utf-8") as lines, torch.no_grad():
        for line in filter(str.strip, lines):
            ids = torch.tensor(
                [*tokenizer.encode(json.loads(line)["text"], add_special_tokens=False).ids, end]
            )
            logits = model(input_ids=ids[None], use_cache=False).logits[0]
            total += F.cross_entropy(logits[:-1].double(), ids[1:], reduction="sum").item()
            targets += len(ids) - 1
    print(json.dumps({"loss": total / targets, "targets": targets}))


if __name__ == "__main__":
    main()
