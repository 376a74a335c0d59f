"""Check that C++ files keep to the layering, and vendors' code to its places.

Takes paths relative to the repository's root.
"""

import re
import sys
from pathlib import Path

# A folder of src/ may include itself and the folders before it.
LAYERS = [
    "core",
    "io",
    "backend",
    "kernels",
    "check",
    "parallel",
    "model",
    "config",
    "families",
    "tokenizer",
    "deck",
    "optim",
    "chat",
    "data",
    "pack",
    "checkpoint",
    "report",
    "batch",
    "engine",
    "train",
    "tools",
    "api",
    "cli",
]
BACKENDS = ["portable", "cpu", "cuda", "hip", "projected", "single", "mpi", "nccl"]
SEEN_BY_BACKENDS = ["core", "backend", "kernels", "portable", "single"]

INCLUDE = re.compile(r'\s*#\s*include\s*(?:"([^"]+)"|<([^>]+)>)')
VENDOR = re.compile(
    r"cuda|cublas|cudnn|cutlass/|cute/|cub/|nccl|mpi\.h|dnnl|oneapi/|hip/|hipblas|rccl/|\w*intrin\.h"
)

INTRINSICS_HEADER = Path("src/core/intrinsics.hpp")
VENDOR_HEADERS = (
    INTRINSICS_HEADER,
    *(Path("src/core", name) for name in ("device_clock.hpp", "e4m3.hpp", "team_intrinsics.hpp")),
)
# Inline assembly, x86 and Arm intrinsics, and names with two leading underscores that not all compilers have.
INTRINSIC = re.compile(
    r"\b(asm|_mm\d*_\w+|v(ld|st)[1-4]q?_\w+|(thread|block)Idx|(block|grid)Dim|warpSize"
    r"|__builtin_(ia32|amdgcn|aarch64|arm|neon)_\w+|__(?!builtin_|attribute__|int128|has_|VA_|FILE__|LINE__|func__)\w+)\b"
)
COMMENT_OR_STRING = re.compile(r'//.*|"(\\.|[^"\\])*"')


def allowed_folders(file: Path) -> list[str]:
    match file.parts:
        case ("src", folder, *_) if folder in LAYERS:
            return LAYERS[: LAYERS.index(folder) + 1]
        case ("backends", "registry.cpp"):
            return [*SEEN_BY_BACKENDS, "check", *BACKENDS]
        case ("backends", "nccl", *_):
            return [*SEEN_BY_BACKENDS, "cuda", "mpi", "nccl"]
        case ("backends", "hip", *_):
            return [*SEEN_BY_BACKENDS, "cuda", "hip"]
        case ("backends", "projected", *_):
            return [*SEEN_BY_BACKENDS, "cuda", "projected"]
        case ("backends", folder, *_):
            return [*SEEN_BY_BACKENDS, folder]
        case ("tests" | "perf", *_):
            return LAYERS + BACKENDS
    return []


def fault(file: Path, own: str | None, system: str | None) -> str | None:
    if system:
        may_see_vendors = file.parts[0] == "backends" and file.parts[1] != "portable"
        is_callers_mpi = file.parts[:2] == ("tests", "guest") and system == "mpi.h"
        if VENDOR.match(system) and not (may_see_vendors or is_callers_mpi):
            return f"<{system}> is a vendor's header, and belongs in that vendor's backend"
    elif own:
        folder = own.split("/")[0]
        if folder == "..":
            return f'"{own}" is a relative path; name it from src/, backends/ or tests/'
        if folder in LAYERS + BACKENDS and folder not in allowed_folders(file):
            return f'"{own}" breaks the layering; this file may include: {", ".join(allowed_folders(file))}'
    return None


def line_fault(file: Path, line: str) -> str | None:
    if include := INCLUDE.match(line):
        return fault(file, include[1], include[2])
    is_portable = file.parts[0] in ("src", "include") or file.parts[:2] == ("backends", "portable")
    if (
        is_portable
        and file not in VENDOR_HEADERS
        and (name := INTRINSIC.search(COMMENT_OR_STRING.sub("", line)))
    ):
        return f"{name[0]} is a vendor's own, and belongs in {INTRINSICS_HEADER} or that vendor's backend"
    return None


def main() -> int:
    faults = [
        f"{file}:{number}: {message}"
        for file in map(Path, sys.argv[1:])
        for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1)
        if (message := line_fault(file, line))
    ]
    for line in faults:
        print(line, file=sys.stderr)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
