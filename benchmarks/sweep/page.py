"""Write the sweep's results as the manual's page."""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from benchmarks.sweep.judging import TOLERANCE
from benchmarks.sweep.results import Outcome, Result
from nbtools.models.common.shrunk_models import MAPPINGS

_TITLES = {
    "causal": "Causal LM",
    "seq2seq": "Seq2seq",
    "masked-lm": "Masked LM",
    "image-text": "Image-text",
    "image-classification": "Image classification",
}
_JUDGED = {
    Outcome.EXACT: "Exact",
    Outcome.NO_CACHE: "No cache",
    Outcome.TEXT_ONLY: "Text only",
    Outcome.REFUSED: "Refused",
    Outcome.OVER_LIMIT: "Over the limit",
    Outcome.CRASHED: "Crashed",
    Outcome.WRONG: "Wrong in silence",
}
_UNJUDGED = {Outcome.NOT_BUILT: "Not built", Outcome.NOT_RUN: "Not run by PyTorch"}
_LONGEST_CAUSE = 170


def write_page(results: Iterable[Result]) -> str:
    """Return the Markdown of the page: a summary, and each mapping's architectures by outcome."""
    by_mapping: dict[str, list[Result]] = {mapping: [] for mapping in _TITLES}
    for result in sorted(results, key=lambda each: each.model_type):
        by_mapping[result.mapping].append(result)
    everything = [result for each in by_mapping.values() for result in each]
    header = ["Mapping", "PyTorch runs", *_JUDGED.values(), *_UNJUDGED.values(), "Not swept"]
    sizes = {mapping: len(names) for mapping, (_, names) in MAPPINGS.items()}
    rows = [_summarize(_TITLES[mapping], each, sizes[mapping]) for mapping, each in by_mapping.items()]
    introduction = (
        Path(__file__)
        .with_name("introduction.md")
        .read_text()
        .format(
            versions=", ".join(
                f"{name} {version(name).split('+')[0]}" for name in ("transformers", "torch", "onnxruntime")
            ),
            summary=_write_table(header, [*rows, _summarize("All", everything, sum(sizes.values()))]),
            tolerance=TOLERANCE,
            minutes=sum(result.seconds for result in everything) / 60,
        )
    )
    return "\n".join(
        [introduction, *(_write_section(_TITLES[name], each) for name, each in by_mapping.items() if each)]
    )


def _summarize(title: str, results: Sequence[Result], size: int) -> list[str]:
    counts = {outcome: sum(result.outcome == outcome for result in results) for outcome in (*_JUDGED, *_UNJUDGED)}
    judged = sum(counts[outcome] for outcome in _JUDGED)
    exact, *others = *counts.values(), size - sum(counts.values())
    return [title, str(judged), f"{exact} ({exact / judged:.1%})" if judged else "0", *map(str, others)]


def _write_section(title: str, results: Sequence[Result]) -> str:
    exact = ", ".join(result.model_type for result in results if result.outcome == Outcome.EXACT)
    rows = []
    for outcome, label in {**_JUDGED, **_UNJUDGED}.items():
        by_cause = defaultdict(list)
        for result in results:
            if result.outcome == outcome != Outcome.EXACT:
                by_cause[shorten_cause(result.cause)].append(result.model_type)
        rows += [[", ".join(names), label, cause] for cause, names in by_cause.items()]
    listed = textwrap.fill(f"**Exact:** {exact or 'none'}.", 125, break_on_hyphens=False)
    table = [_write_table(["`model_type`", "Outcome", "Cause"], rows)] if rows else []
    return "\n\n".join([f"## {title}", listed, *table]) + "\n"


def shorten_cause(cause: str) -> str:
    """Keep a message's first sentence, without source lines or what is particular to one run."""
    cause = re.sub(r" \(\S+\.py:\d+: .*?\)(?=: |\. [A-Z]|\.$)", "", cause)
    cause = re.sub(r"^\w+(ForConditionalGeneration|ForCausalLM|Model) ", "It ", cause)
    sentence = re.split(r"(?<=\.) (?=[A-Z])", re.sub(r"'/\S+'", "a folder", cause))[0]
    sentence = sentence.replace("`", "")
    return re.sub(r"([|<*\[])", r"\\\1", textwrap.shorten(sentence, _LONGEST_CAUSE, placeholder=" ..."))


def _write_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
