"""Times Hugging Face `tokenizers` on a JSONL file, for comparison with perf/tokenize.cpp.

Only `encode_batch_fast` is timed: loading the tokenizer, parsing JSON and saving ids are not.
"""

import argparse
import json
import time

from tokenizers import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="JSONL with `text`")
    parser.add_argument("--tokenizer", required=True, help="a tokenizer.json")
    parser.add_argument("--batch", type=int, default=1000, help="records in a call")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(args.tokenizer)
    with open(args.data, encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    tokens = 0
    wall, cpu = time.perf_counter(), time.process_time()
    for first in range(0, len(texts), args.batch):
        tokens += sum(map(len, tokenizer.encode_batch_fast(texts[first : first + args.batch])))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{len(texts)} documents, {tokens} tokens before end tokens: {wall:.3f} s wall, {cpu:.3f} s CPU")


if __name__ == "__main__":
    main()
