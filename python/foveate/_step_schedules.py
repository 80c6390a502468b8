"""The schedules of one forward pass, for the engines' plug-ins."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from foveate._call._schedule import Schedule
from foveate._schedule import schedule


class StepSchedules:
    """The first layer of each kind makes a schedule, and the others take it.

    So a CUDA graph captures the making with the layers, for its own padded sizes, and a replay
    needs nothing from the host. That layer makes a new one whenever it comes again, since engines
    run a step once more to capture it.
    """

    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[Hashable, Schedule]] = {}  # by kind, with the maker

    def of_layer(
        self,
        layer: Hashable,
        arguments: tuple[Tensor, Tensor, Tensor, Tensor],
        options: dict[str, Any],
        group: Hashable = None,
    ) -> Schedule:
        """For that call of `attention_with_cache`. A `group`'s layers share their index tensors."""
        q, keys, values, _ = arguments
        sizes = q.shape, q.dtype, keys.shape[1:], keys.dtype, values.size(-1)
        get = options.get
        rules = get("causal"), get("window"), not get("softcap"), get("alibi_slopes") is None
        kind = group, sizes, rules
        maker, made = self._made.get(kind, (layer, None))
        if made is None or maker == layer:
            made = schedule(*arguments, **options)
            self._made[kind] = layer, made
        return made
