"""Pages for a benchmark and a profile."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from nbtools.base.wording import format_bytes
from nbtools.render.page import Block, Collapsible, Page, Table, Text, describes

if TYPE_CHECKING:
    from nbtools.session.benchmark import Benchmark, Timing
    from nbtools.session.profile import Profile

_NOISE_THRESHOLD = 0.2
_MAX_ROWS = 12


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def format_rate(tokens_per_second: float | None) -> str:
    return "" if tokens_per_second is None else f"{tokens_per_second:,.{int(tokens_per_second < 100)}f}"


@describes("Benchmark")
def _describe_benchmark(benchmark: Benchmark) -> Page:
    rows = benchmark.rows
    base = next(row for row in rows if row.latency)
    columns = {
        "": [row.name for row in rows],
        "Prompt": [format_duration(row.prompt_time) for row in rows],
        "Tokens/s": [format_rate(row.tokens_per_second) for row in rows],
        "Latency": [format_duration(row.latency) for row in rows],
        f"Against {base.name}": [_format_speedup(row, base) for row in rows],
        "Size": [format_bytes(row.size) for row in rows],
    }
    filled = {header: cells for header, cells in columns.items() if any(cells)}
    blocks: list[Block] = [Table(list(filled), list(zip(*filled.values(), strict=True)))]
    blocks += [Text(f"{row.name}: {row.remark}", "warning") for row in rows if row.remark]
    if (noise := max(row.noise for row in rows)) > _NOISE_THRESHOLD:
        blocks.append(Text(f"Repeats differed by up to {noise:.0%}, so smaller differences are noise.", "warning"))
    return Page(f"Benchmark: {benchmark.work}", [*blocks, *(Text(note, "quiet") for note in benchmark.notes)])


def _format_speedup(row: Timing, base: Timing) -> str:
    """Format the speed-up over `base`. A row with a remark did different work, so it is not compared."""
    return f"{base.latency / row.latency:.2f}x" if base.latency and row.latency and not row.remark else ""


@describes("Profile")
def _describe_profile(profile: Profile) -> Page:
    summary = (
        f"The kernels took {format_duration(profile.seconds)} of the call's {format_duration(profile.latency)}. "
        "Recording slows the call, so take totals from benchmark()."
    )
    tables = [*_tabulate_times("Module", profile.by_module), *_tabulate_times("Operator", profile.by_operator)]
    return Page(f"Profile: {profile.work}", [*tables, Text(summary, "quiet")])


def _tabulate_times(header: str, seconds: Mapping[str, float]) -> list[Block]:
    """Tabulate each name's time and its fraction of the total, with the tail collapsed."""
    total = sum(seconds.values()) or 1
    rows = [(name, format_duration(each), f"{each / total:.1%}") for name, each in seconds.items()]
    rest = sum(list(seconds.values())[_MAX_ROWS:]) / total
    first, others = (Table((header, "Time", "Share"), some) for some in (rows[:_MAX_ROWS], rows[_MAX_ROWS:]))
    return [first, Collapsible(f"and {len(others.rows)} more, {rest:.1%} in all", [others])] if others.rows else [first]
