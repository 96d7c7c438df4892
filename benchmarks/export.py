"""Time an export that copies its blocks against one that traces them all: python -m benchmarks.export [MODEL]"""

import sys

import nbtools as nb


def stage_seconds(model: str, copy_blocks: bool) -> dict[str, float]:
    export = nb.stepwise(model, copy_blocks=copy_blocks)
    export.finish()
    return {stage.name: stage.seconds for stage in export.stages}


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    # The first export in a process also pays for imports inside torch, which would count against one side.
    nb.export(nb.tiny("llama"))
    copied, plain = stage_seconds(model, True), stage_seconds(model, False)
    print(f"{'stage':<10}{'copied':>8}{'plain':>8}")
    for name in copied:
        print(f"{name:<10}{copied[name]:>8.1f}{plain[name]:>8.1f}")
    totals = sum(copied.values()), sum(plain.values())
    print(f"{'total':<10}{totals[0]:>8.1f}{totals[1]:>8.1f}   {totals[1] / totals[0]:.1f} times faster")


if __name__ == "__main__":
    main(*sys.argv[1:])
