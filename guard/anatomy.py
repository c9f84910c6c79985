"""What calibration learnt about a model's insides: where it can be tapped, and where its logits are."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from guard.errors import OptionError, unknown
from guard.hooks import Site


@dataclass(frozen=True)
class Tap:
    """One output of one layer."""

    name: str
    layer: int
    call: int
    shape: list[int]
    """Without the batch axis, and channels last."""
    channels_first: bool
    dropout: float
    """The rate, if the layer is a dropout layer."""

    @property
    def site(self) -> Site:
        return self.layer, self.call


@dataclass(frozen=True)
class Anatomy:
    taps: list[Tap]
    """Every tappable layer before the logits, in the order of the forward pass."""
    chosen: list[str]
    """The layers that detectors read, from early to late: the user's choice, or the end of each block."""
    output: int
    """Which of the model's flattened outputs is the classification."""
    output_kind: str
    """`softmax`, `log_softmax`, `logits` or `multi_label`; with one unit, `sigmoid` or `one_logit`."""
    classes: int
    logits_site: list[int] | None
    """Where the logits can be read, if not from the output itself."""
    logits_inside: bool
    """Whether they are the site's input to its own activation, as opposed to its output."""

    @property
    def labelled_classes(self) -> int:
        """How many classes a label can name; 0 where several can be right, and the top answer stands in for labels."""
        return 0 if self.output_kind == "multi_label" else self.classes

    def layers(self, *, every: bool) -> list[str]:
        return [tap.name for tap in self.taps] if every else list(self.chosen)

    @cached_property
    def by_name(self) -> dict[str, Tap]:
        return {tap.name: tap for tap in self.taps}


def resolve_layers(taps: Sequence[Tap], names: Sequence[str]) -> list[str]:
    """Full names, in forward order. The last part of a nested layer's path is enough where it is unique."""
    valid = [tap.name for tap in taps]
    found = set()
    for name in names:
        matches = [name] if name in valid else [path for path in valid if path.endswith(f"/{name}")]
        if not matches:
            raise unknown("hidden layer", name, valid)
        if len(matches) > 1:
            raise OptionError(f"Several layers are called {name!r}. Name one of: {', '.join(matches)}.")
        found.add(matches[0])
    return [name for name in valid if name in found]
