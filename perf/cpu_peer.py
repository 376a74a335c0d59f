#!/usr/bin/env python3
"""Time a deck's training step on the CPU, in Sheaf and in transformers, eager and compiled.

    cpu_peer.py inputs/quickstart.yaml perf/cpu_large.yaml [--precision fp32]

Both train the deck's model on the same random documents with the same threads, precision, balance loss,
clipping and AdamW with fp32 master weights. The documents have one length and fill their packs, which is
PyTorch's best case: a plain batch, without padding or masks. Prints one JSON line for each deck.
Needs torch and transformers, and the build targets `sheaf` and `product_rate`.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

WARM_UP_STEPS = 3


@dataclass
class Job:
    deck: dict[str, Any]
    precision: str
    tokens: torch.Tensor  # [steps, documents, length]

    def rate(self, step_seconds: list[float]) -> int:
        """Tokens per second in the median step."""
        return round(self.tokens[0].numel() / statistics.median(step_seconds[WARM_UP_STEPS:]))


def make_job(path: Path, precision: str, length: int, steps: int) -> Job:
    deck = yaml.safe_load(path.read_text())
    budget = deck["packing"]["token_budget"]
    if budget % length:
        raise SystemExit(f"--length must divide packing.token_budget, which is {budget} in {path}")
    documents = deck["train"]["packs_per_step"] * budget // length
    size = (WARM_UP_STEPS + steps, documents, length)
    tokens = torch.randint(deck["model"]["vocab_size"], size, generator=torch.Generator().manual_seed(0))
    return Job(deck, precision, tokens)


def run(*command: str | Path) -> str:
    environment = {**os.environ, "OMP_NUM_THREADS": str(torch.get_num_threads())}
    return subprocess.run(command, env=environment, check=True, text=True, stdout=subprocess.PIPE).stdout


def sheaf_metrics(job: Job, program: Path) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        records = (json.dumps({"input_ids": ids}) for ids in job.tokens.flatten(0, 1).tolist())
        (folder / "data.jsonl").write_text("\n".join(records))
        deck = {
            "model": job.deck["model"],
            "packing": job.deck["packing"],
            "data": {"train": "data.jsonl"},
            "backend": "cpu",
            "precision": job.precision,
            "optimizer": {"lr": 1e-4, "schedule": "constant"},
            "train": {"steps": len(job.tokens), "packs_per_step": job.deck["train"]["packs_per_step"]},
            "output": {"dir": "run", "checkpoint_every": 0},
        }
        (folder / "deck.yaml").write_text(yaml.safe_dump(deck))
        run(program, "train", folder / "deck.yaml")
        return [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]


def torch_step_seconds(job: Job, experts: str, compiled: bool) -> list[float]:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**job.deck["model"], output_router_logits=True, use_cache=False)
    dtype = torch.bfloat16 if job.precision == "bf16" else torch.float32
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation=experts).train()
    weights = list(model.parameters())
    masters = [weight.detach().float() for weight in weights]  # in fp32, the weights themselves
    optimizer = torch.optim.AdamW(masters, lr=1e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    forward = torch.compile(model) if compiled else model

    seconds = []
    for batch in job.tokens:
        start = time.perf_counter()
        forward(input_ids=batch, labels=batch).loss.backward()
        for weight, master in zip(weights, masters, strict=True):
            if weight.grad is not None:  # Qwen4's index has none
                master.grad, weight.grad = weight.grad.float(), None
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        for weight, master in zip(weights, masters, strict=True):
            weight.data.copy_(master)
        seconds.append(time.perf_counter() - start)
    return seconds


def compare(job: Job, programs: Path, modes: list[str]) -> dict[str, Any]:
    metrics = sheaf_metrics(job, programs / "sheaf")
    if any(step["tokens"] != job.tokens[0].numel() for step in metrics):
        raise SystemExit("Sheaf's packs were not full: raise the deck's packing.max_sequences, or --length")
    ours = job.rate([step["step_ms"] / 1e3 for step in metrics])
    gflops = 1e3 * statistics.median(step["tflops"] for step in metrics[WARM_UP_STEPS:])
    ceiling = float(run(programs / "product_rate", "--backend", "cpu", "--precision", job.precision))
    peers = {
        f"{mode}, {experts} experts": job.rate(torch_step_seconds(job, experts, mode == "compiled"))
        for mode in modes
        for experts in ("eager", "grouped_mm")
    }
    return {
        "precision": job.precision,
        "threads": torch.get_num_threads(),
        "sheaf_tokens_per_s": ours,
        "torch_tokens_per_s": peers,
        "speedup": round(ours / max(peers.values()), 2),
        "sheaf_gflops": round(gflops, 1),
        "product_gflops": ceiling,
        "share_of_product_rate": round(gflops / ceiling, 2),
    }


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cli.add_argument("decks", type=Path, nargs="+")
    cli.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    cli.add_argument("--length", type=int, default=512, help="tokens in a document")
    cli.add_argument("--steps", type=int, default=10, help="timed steps")
    cli.add_argument("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    cli.add_argument("--programs", type=Path, default=Path(__file__).parents[1] / "build/host/bin")
    args = cli.parse_args()
    for deck in args.decks:
        job = make_job(deck, args.precision, args.length, args.steps)
        print(json.dumps({"deck": str(deck), **compare(job, args.programs, args.modes)}), flush=True)


if __name__ == "__main__":
    main()
