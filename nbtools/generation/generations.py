"""What `generate_many` returns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nbtools.base.display import Displayable, present
from nbtools.generation.result import Generation

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Stay:
    """Where and when one prompt ran: in the steps from `start` up to, but not including, `end`."""

    slot: int
    start: int
    end: int
    label: str


class Generations(Displayable, list[Generation]):
    """One result for each prompt, in their order."""

    def __init__(self, results: Iterable[Generation], stays: Iterable[Stay], slots: int) -> None:
        super().__init__(results)
        self.stays = list(stays)
        """For each prompt, its `.slot`, and the steps of the decoder from `.start` to `.end`."""
        self.slots = slots

    @property
    def steps(self) -> int:
        """How often the step graph ran."""
        return max(stay.end for stay in self.stays)

    @property
    def use(self) -> float:
        """The share of slots that held a prompt, over all steps."""
        return sum(stay.end - stay.start for stay in self.stays) / max(1, self.slots * self.steps)

    def plot(self) -> Figure:
        """Which prompt held each slot at each step."""
        figure: Figure = present("figure", self)
        return figure
