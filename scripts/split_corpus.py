"""Turn a folder of .txt files into train.jsonl and eval.jsonl, one record a file."""

import argparse
import json
from pathlib import Path

HOLD_OUT_EVERY = 25


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("sources", type=Path)
    cli.add_argument("corpus", type=Path)
    args = cli.parse_args()
    files = sorted(args.sources.rglob("*.txt"))
    if len(files) < HOLD_OUT_EVERY:
        cli.error(f"{args.sources} holds {len(files)} .txt files; at least {HOLD_OUT_EVERY} are needed")
    with (args.corpus / "train.jsonl").open("w") as train, (args.corpus / "eval.jsonl").open("w") as held_out:
        for number, file in enumerate(files, 1):
            record = json.dumps({"text": file.read_text(encoding="utf-8")})
            print(record, file=train if number % HOLD_OUT_EVERY else held_out)


if __name__ == "__main__":
    main()
