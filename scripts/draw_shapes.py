"""Draw small pictures of shapes, with captions, for inputs/captions.yaml. It needs only Python.

    python3 scripts/draw_shapes.py [FOLDER]        # by default inputs/corpus/shapes

`swapped.jsonl` has the captions of `eval.jsonl`, each with the next record's picture.
"""

import json
import random
import struct
import sys
import zlib
from collections.abc import Callable
from pathlib import Path

END, IMAGE = 256, 257  # after the bytes
COLORS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (50, 80, 230), "yellow": (230, 220, 50)}
# Whether a point is inside, in units of the shape's radius.
SHAPES: dict[str, Callable[[float, float], bool]] = {
    "disc": lambda x, y: x * x + y * y < 1,
    "ring": lambda x, y: 0.45 < x * x + y * y < 1,
    "cross": lambda x, y: max(abs(x), abs(y)) < 1 and min(abs(x), abs(y)) < 0.25,
}
PLACES = {"top left": (1, 1), "top right": (3, 1), "bottom left": (1, 3), "bottom right": (3, 3)}


def write_png(path: Path, rows: list[bytes]) -> None:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", len(rows[0]) // 3, len(rows), 8, 2, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + data) + chunk(b"IEND"))


def draw(path: Path) -> str:
    """Returns the caption."""
    color, shape, place = (random.choice(list(names)) for names in (COLORS, SHAPES, PLACES))
    width, height = random.randint(40, 64), random.randint(40, 64)
    left = PLACES[place][0] * width / 4 + random.uniform(-2, 2)
    top = PLACES[place][1] * height / 4 + random.uniform(-2, 2)
    radius = min(width, height) * random.uniform(0.17, 0.23)
    paints = [bytes([random.randint(0, 60)] * 3), bytes(v + random.randint(-25, 25) for v in COLORS[color])]
    rows = [
        b"".join(paints[SHAPES[shape]((x - left) / radius, (y - top) / radius)] for x in range(width))
        for y in range(height)
    ]
    write_png(path, rows)
    return f"{color} {shape}, {place}"


def write_records(path: Path, images: list[str], captions: list[str]) -> None:
    with path.open("w") as file:
        for image, caption in zip(images, captions, strict=True):
            print(json.dumps({"images": [image], "input_ids": [IMAGE, *caption.encode(), END]}), file=file)


def main() -> None:
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent / "inputs/corpus/shapes"
    (folder / "images").mkdir(parents=True, exist_ok=True)
    random.seed(0)
    for name, count in [("train", 4000), ("eval", 200)]:
        images = [f"images/{name}-{i}.png" for i in range(count)]
        captions = [draw(folder / image) for image in images]
        write_records(folder / f"{name}.jsonl", images, captions)
    write_records(folder / "swapped.jsonl", images[1:] + images[:1], captions)


if __name__ == "__main__":
    main()
