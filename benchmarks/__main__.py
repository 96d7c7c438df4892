"""Runs the benchmarks, and prints the tables of docs/benchmarks.md. Let nothing else run beside it."""

import argparse
import importlib

PARTS = (
    "generation",
    "speculation",
    "quantized",
    "speech",
    "single_file",
    "static",
    "batching",
    "recipes",
    "one_pass",
    "architectures",
    "export",
    "memory",
    "interaction",
    "inspection",
    "loading",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="how often each tool runs each case")
    options = parser.parse_args()
    if stray := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {stray.pop()!r}; choose from {', '.join(PARTS)}")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    for part in options.parts or PARTS:
        print(f"## {part.capitalize().replace('_', ' ')}\n", flush=True)
        importlib.import_module(f"benchmarks.{part}").run(options.rounds)


if __name__ == "__main__":
    main()
