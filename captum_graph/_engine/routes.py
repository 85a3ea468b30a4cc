"""Checks masks again where the model takes a branch that the checks so far did not."""

from __future__ import annotations

from dataclasses import dataclass, field

from captum_graph._engine.checks import prove_masks
from captum_graph._engine.examples import Examples
from captum_graph._engine.runner import Masking, Route, Runner
from captum_graph._engine.survey import Profile
from captum_graph.errors import UnsupportedModelError


@dataclass
class Routes:
    """The passes of one job. They are checked afterwards, since a method may hook into them."""

    runner: Runner
    profile: Profile
    masking: Masking
    refusal: UnsupportedModelError | None = None
    """Why masks cannot follow the model on this job's graphs."""
    _unchecked: dict[Route, Examples] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._known_gaps = self.profile.gaps.found

    def note(self, examples: Examples) -> None:
        """The last pass was under masks, on these examples."""
        if self.runner.route not in self.profile.checked_routes and examples.num_units > 0:
            self._unchecked.setdefault(self.runner.route, examples)

    def check(self) -> None:
        """Raise unless masks equal deletion in all the passes since the last check."""
        unchecked, self._unchecked = self._unchecked, {}
        for route, examples in unchecked.items():
            new = route not in self.profile.checked_routes
            if new and prove_masks(self.runner, self.profile, examples, self.masking):
                self.profile.checked_routes.add(route)

    def hold(self) -> bool:
        """As ``check``, for work that may be done again: without masks, or past new gaps."""
        try:
            self.check()
        except UnsupportedModelError as error:
            self.refusal = error
            return False
        known, self._known_gaps = self._known_gaps, self.profile.gaps.found
        return known == self._known_gaps
