#!/usr/bin/env python3
"""Check that transformers finds in an export the ids, the loss and the stopping point that Sheaf has.

    check_exports.py SHEAF [MODEL ...]        # needs torch, torchvision, Pillow and transformers 5

Each family learns a text from fresh weights, with a BPE and with bytes, and a chat from a base model's folder
that transformers wrote. It learns the chat once more with a SentencePiece BPE, to which the deck adds the
template's tokens, and with YaRN. No tokenizer is the family's own. It prints a line for each run.
"""

import copy
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
DENSE: dict[str, Any] = {
    "vocab_size": 710,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
HYBRID: dict[str, Any] = {
    "head_dim": 16,
    "full_attention_interval": 2,
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
}
ROUTED: dict[str, Any] = {"num_local_experts": 4, "num_experts_per_tok": 2}
SIGMOID: dict[str, Any] = {
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "n_group": 3,
    "topk_group": 2,
    "first_k_dense_replace": 1,
}
QWEN4: dict[str, Any] = {
    **HYBRID,
    **{"hc_count": 2, "hc_lowrank": 4, "indexer_n_heads": 24, "indexer_head_dim": 16, "indexer_budget": 12},
}
NGRAMS: dict[str, Any] = {
    "ple_layer_ids": [1],
    "ngram_vocab_size_base": 30,
    "split_ngram_parts": 3,
    "eos_token_id": 256,
}
IMAGE = 200  # a byte, or a merge, that no text here has
VISION: dict[str, Any] = {
    "vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 4}
    | {"out_hidden_size": 32, "num_position_embeddings": 4},
    "image_token_id": IMAGE,
}
MODELS: dict[str, dict[str, Any]] = {
    "llama": DENSE,
    "mistral": DENSE | {"sliding_window": 7},
    "mixtral": DENSE | ROUTED,
    "gpt_oss": DENSE | ROUTED | {"sliding_window": 7, "head_dim": 8, "swiglu_limit": 1.0},
    "glm4_moe": DENSE | SIGMOID | {"attention_bias": True},
    "deepseek_v3": DENSE
    | SIGMOID
    | {"num_key_value_heads": 4, "q_lora_rank": None, "kv_lora_rank": 12}
    | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6},
    "qwen2": DENSE | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": DENSE | {"head_dim": 12, "tie_word_embeddings": True},
    "qwen3_moe": DENSE | ROUTED | {"moe_intermediate_size": 8},
    "qwen3_5_text": DENSE | HYBRID,
    "qwen3_5_moe_text": {key: value for key, value in (DENSE | HYBRID).items() if key != "intermediate_size"}
    | ROUTED
    | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    "qwen3_5": VISION | {"text_config": DENSE | HYBRID},
    "qwen4_text": DENSE | QWEN4,
    "qwen4_moe": VISION
    | {
        "text_config": {key: value for key, value in DENSE.items() if key != "intermediate_size"}
        | QWEN4
        | NGRAMS
        | ROUTED
        | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "output_gate_type": "sigmoid"}
    },
    "granitemoe": DENSE
    | ROUTED
    | {
        "embedding_multiplier": 3,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.4,
        "logits_scaling": 0.6,
    },
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROMPT, REST = "In 2024 the", " sheaf's 1,000 stalks stood."
CHAT = [{"role": "user", "content": "Tea at 1600?"}, {"role": "assistant", "content": "Yes, I'M in."}]
# Qwen's normalizer and pre-tokenizer treat the accent, the digits, the capitals and the newlines otherwise.
HELD_OUT = "Cafe\u0301 12345: IT'S (the) end.\n\n  x = f(self, 1000)\n\treturn"
LONGEST = 40
YARN = {"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 16}
CHAT_STARTS = ["folder", "grown"]


class Run:
    def __init__(self, program: Path, folder: Path) -> None:
        self.program, self.folder = program, folder

    def write(self, name: str, *records: dict[str, Any]) -> None:
        (self.folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))

    def sheaf(self, *words: str) -> str:
        done = subprocess.run([self.program, *words], cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def ids(self, file: str) -> list[int]:
        listing = self.sheaf("plan", "deck.yaml", "--record", f"{file}:1")
        return [int(token) for token in re.findall(r"^ *\d+ [ *] +(\d+)  ", listing, re.MULTILINE)]


def model_class(name: str) -> Any:
    return AutoModelForImageTextToText if "vision_config" in MODELS[name] else AutoModelForCausalLM


def write_tokenizer(start: str, folder: Path) -> dict[str, Any]:
    """Returns the keys of a config that fits it."""
    if start == "grown":
        file = json.loads((FIXTURES / "tokenizers/sentence_piece.json").read_text())["file"]
        spaces = {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "}
        file["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]}
        config = {"tokenizer_class": "LlamaTokenizer", "chat_template": TEMPLATE}
        folder.mkdir()
        (folder / "tokenizer.json").write_text(json.dumps(file))
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return {"eos_token_id": 2, "vocab_size": len(file["model"]["vocab"])}
    file = str(FIXTURES / "tokenizers/gpt2.json")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=file, eos_token="<|endoftext|>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return {"eos_token_id": 700}


def write_base_model(name: str, start: str, folder: Path) -> None:
    """Its only end token is that of a document, and its files know nothing of the template's."""
    keys = copy.deepcopy(MODELS[name])
    text = keys.get("text_config", keys)
    text |= {"bos_token_id": None} | write_tokenizer(start, folder)
    if "ple_layer_ids" in text:
        text["vocab_size"] += 2  # its embedding cannot grow
    if name.startswith("qwen") and "num_local_experts" in text:
        text["num_experts"] = text.pop("num_local_experts")
    torch.manual_seed(0)
    model = model_class(name).from_config(AutoConfig.for_model(name, **keys))
    model.save_pretrained(folder, save_original_format=start != "grown" or name != "mixtral")  # or else fused


def train(name: str, start: str, run: Run) -> None:
    data: dict[str, Any] = {"train": "train.jsonl", "eval": "eval.jsonl", "cache": "cache"}
    model = {"model_type": name} | MODELS[name]
    records: list[dict[str, Any]] = [{"messages": CHAT} if start in CHAT_STARTS else {"text": PROMPT + REST}]
    if start in CHAT_STARTS:
        write_base_model(name, start, run.folder / "base")
        model = {"from": "base"}
    if start == "grown":
        model["rope_parameters"] = YARN
        data["special_tokens"] = ["<|im_start|>", "<|im_end|>"]
    elif start == "fresh":
        data["tokenizer"] = str(shutil.copy(FIXTURES / "tokenizers/llama3.json", run.folder))
    if "vision_config" in MODELS[name]:
        records.append({"input_ids": [7, IMAGE, 8], "images": [str(FIXTURES / "images/small.png")]})
    run.write("train.jsonl", *records)
    run.write("eval.jsonl", {"text": HELD_OUT})
    keys = {"packing": {"token_budget": 128}, "optimizer": {"lr": 1e-2}, "train": {"epochs": 120}}
    run.write("deck.yaml", {"model": model, "data": data, "precision": "fp32"} | keys)
    run.sheaf("train", "deck.yaml")
    run.sheaf("export", "runs/deck", "export")


@torch.no_grad()
def compare(name: str, start: str, run: Run) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "export")
    model, report = model_class(name).from_pretrained(run.folder / "export", output_loading_info=True)
    loads = not any(report.values())

    end = model.config.get_text_config().eos_token_id
    ids = [*tokenizer(HELD_OUT).input_ids, end]
    same_ids = ids == run.ids("eval.jsonl")
    loss = model(input_ids=torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
    own_loss = json.loads(run.sheaf("eval", "deck.yaml"))["loss"]

    if start in CHAT_STARTS:
        same_ids &= tokenizer.apply_chat_template(CHAT)["input_ids"] == run.ids("train.jsonl")
        prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
        words, learnt = ["--chat", "--prompt", CHAT[0]["content"]], CHAT[1]["content"]
    else:
        prompt, words, learnt = tokenizer(PROMPT, return_tensors="pt"), ["--prompt", PROMPT], REST
    written = model.generate(**prompt, max_new_tokens=LONGEST)[0, prompt["input_ids"].shape[1] :]
    own_text = run.sheaf("generate", "deck.yaml", "--max-tokens", str(LONGEST), *words)[:-1]
    same_stop = tokenizer.decode(written[:-1]) == own_text == learnt

    error = abs(loss / own_loss - 1)
    print(
        f"{name:17}{start:7} loads: {loads}; same {len(ids)} ids: {same_ids}; "
        f"loss {own_loss:.6f} and {loss:.6f} ({error:.0e}); "
        f"same stop after {len(written)} tokens: {same_stop}",
        flush=True,
    )
    return loads and same_ids and error < 1e-5 and same_stop


def main() -> int:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    wrong = 0
    for name in sys.argv[2:] or MODELS:
        for start in ["fresh", "bytes", *CHAT_STARTS]:
            with tempfile.TemporaryDirectory() as folder:
                run = Run(Path(sys.argv[1]).resolve(), Path(folder))
                train(name, start, run)
                wrong += not compare(name, start, run)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
