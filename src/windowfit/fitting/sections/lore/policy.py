"""Connects lore activation and placement to the pipeline."""

from collections.abc import Mapping

from windowfit.errors import InvalidSetting
from windowfit.fitting.allocation import Allocation, Demand, SectionBounds
from windowfit.fitting.sections.base import FitContext, SectionPolicy
from windowfit.fitting.sections.lore.placement import PlacedLore, place_lore, wrap_lore
from windowfit.fitting.selection import Selection, TextBlock
from windowfit.flow import Flow
from windowfit.lore import Lore


class LorePolicy(SectionPolicy):
    _uncut: PlacedLore

    def __init__(self, context: FitContext) -> None:
        super().__init__(context)
        lore = context.options.lore
        if not isinstance(lore, Lore):
            raise InvalidSetting(
                f"lore must be a Lore, such as lore.Lore([lore.load(path)]); got {type(lore).__name__}."
            )
        self._lore = lore

    def load_content(self) -> Flow[None]:
        self._uncut = yield from place_lore(self._lore, self.context.request.prompt, None, self.context.counter)

    def measure_demands(self, available_tokens: int, bounds: Mapping[str, SectionBounds]) -> dict[str, Demand]:
        return {"lore": Demand(self._uncut.tokens, max_requested_tokens=self._lore.chat_budget)}

    def select_content(self, allocation: Allocation) -> Selection:
        share = allocation.shares["lore"]
        placed = self._uncut if self._uncut.tokens <= share else self._uncut.fit_within(share)
        return Selection(placed.tokens, lambda: placed.cuts, _build_blocks(placed), lore=placed.active)

    def count_offered_tokens(self) -> dict[str, int]:
        return {"lore": self._uncut.tokens + sum(cut.before for cut in self._uncut.cuts)}


def _build_blocks(placed: PlacedLore) -> list[TextBlock]:
    blocks = [
        TextBlock("lore", "before_instructions", placed.before_instructions),
        TextBlock("lore", "after_instructions", placed.after_instructions),
    ]
    for name, text in placed.outlets.items():
        blocks.append(TextBlock("lore", "outlet", text, placeholder="{{outlet::" + name + "}}"))
    for depth, _, text in placed.depth_messages:
        blocks.append(TextBlock("lore", "depth", wrap_lore(text), depth=depth))
    return [*blocks, TextBlock("lore", "question", placed.beside_question)]
