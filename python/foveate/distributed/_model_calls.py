"""A parallelized model's forward: it takes a whole batch, and runs on this rank's part of it."""

import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from transformers.modeling_outputs import CausalLMOutputWithPast

from foveate.distributed import _groups, _layout, _model_batch, _model_layers
from foveate.distributed._layout import Layout
from foveate.distributed._model_batch import IGNORED_LABEL, Batch
from foveate.distributed._shards import shard, unshard

_OPTIONS = ("num_items_in_batch", "output_hidden_states", "return_dict")
_SERVED = (*_model_batch.ARGUMENTS, *_model_batch.ARGUMENTS_IMPLIED, *_OPTIONS)
_REFUSED_SETTINGS = (
    "output_attentions",
    "output_router_logits",  # A router's loss is a statistic of all tokens.
    "layerdrop",  # Each rank would drop other layers.
    "attn_temperature_tuning",  # It goes by a token's row, not by its position.
)


class SharedForward:
    """Each rank's gradients are its part of the batch's, times the group's size.

    So their mean is the batch's, and the mean is what data parallelism takes.
    """

    def __init__(self, model: Any, group: ProcessGroup) -> None:
        self._model, self._inner, self._group = model, model.forward, group
        self._names = [*inspect.signature(model.forward).parameters]
        functools.update_wrapper(self, model.forward, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        batch, layout, part = self._divide(arguments)
        hidden = arguments.get("output_hidden_states")
        with _model_layers.using(layout):
            outputs = self._inner(
                **part, use_cache=False, return_dict=True, output_hidden_states=hidden
            )
        return self._join(outputs, batch, layout, arguments)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _divide(self, arguments: dict[str, Any]) -> tuple[Batch, Layout, dict[str, Tensor]]:
        config = self._model.config
        with _groups.agreeing(self._group) as call:
            _refuse_others(arguments, config)
            batch = Batch(arguments, relative=bool(getattr(config, "rope_parameters", None)))
            call |= {"function": type(self._model).__name__, **batch.summary()}
            call |= {name: arguments.get(name) for name in _OPTIONS}
            call["num_items_in_batch"] = _count(arguments, batch)
            call |= {"training": self._model.training, "grad mode": torch.is_grad_enabled()}
        layout = _layout.plan(batch.offsets, True, _window_of_all_layers(config), self._group)
        part = {}
        # Models take no empty row. Some choose their rotary frequencies by the last position.
        spare = len(layout.positions) == 0 or _reads_last_position(config)
        last = int(batch.positions.argmax())
        for name, whole in ((batch.input_name, batch.inputs), ("position_ids", batch.positions)):
            mine = shard(whole, layout=layout)
            part[name] = (torch.cat((mine, whole[last, None])) if spare else mine)[None]
        return batch, layout, part

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _join(self, outputs: Any, batch: Batch, layout: Layout, arguments: dict[str, Any]) -> Any:
        def whole(x: Tensor) -> Tensor:
            mine = x[0, : len(layout.positions)]
            return batch.unpacked(_Gather.apply(mine, layout))  # type: ignore[no-untyped-call]

        fields: dict[str, Any] = {}
        if batch.labels is None:
            fields["logits"] = whole(outputs.logits)
        else:
            fields["loss"] = self._loss(outputs.logits, batch, layout, _count(arguments, batch))
        if (states := outputs.hidden_states) is not None:  # A list of layers leaves others None.
            fields["hidden_states"] = tuple(None if x is None else whole(x) for x in states)
        results, named = CausalLMOutputWithPast(**fields), arguments.get("return_dict")
        named = self._model.config.return_dict if named is None else named
        return results if named else results.to_tuple()

    def _loss(self, logits: Tensor, batch: Batch, layout: Layout, count: float | None) -> Tensor:
        assert batch.labels is not None
        labels = shard(batch.labels, layout=layout).to(logits.device)
        spare = logits.size(1) - len(labels)
        labels = torch.nn.functional.pad(labels, (0, spare), value=IGNORED_LABEL)[None]
        mine: Tensor = self._model.loss_function(
            logits, labels, logits.size(-1), shift_labels=labels, num_items_in_batch=count
        )
        total = mine.detach().clone()
        dist.all_reduce(total, group=self._group)
        return total + self._group.size() * (mine - mine.detach())


class _Gather(torch.autograd.Function):
    """Every rank goes on to compute the same from the whole, so backward need send nothing."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, layout: Layout) -> Tensor:
        ctx.layout = layout
        return unshard(part, layout=layout)

    @staticmethod
    def backward(ctx: Any, whole: Tensor) -> tuple[Tensor, None]:
        return shard(whole, layout=ctx.layout) * ctx.layout.group.size(), None


def _count(arguments: dict[str, Any], batch: Batch) -> float | None:
    """What the sum of the tokens' losses is divided by."""
    if batch.labels is None:
        return None
    count = arguments.get("num_items_in_batch")
    return float((batch.labels != IGNORED_LABEL).sum() if count is None else count)


def _refuse_others(arguments: dict[str, Any], config: Any) -> None:
    for name in _REFUSED_SETTINGS:
        if getattr(config, name, None):
            raise NotImplementedError(
                f"the configuration sets {name}, which a parallelized model lacks; turn it off"
            )
    for name, value in arguments.items():
        unset = value is None or (isinstance(value, int) and not value)
        if not unset and name not in _SERVED:
            raise NotImplementedError(
                f"{name} is given, but a parallelized model takes only {', '.join(_SERVED)}"
            )


def _window_of_all_layers(config: Any) -> tuple[int, int]:
    """It only steers the balance. Beside full layers, those with a window are even enough."""
    window, kinds = (getattr(config, x, None) for x in ("sliding_window", "layer_types"))
    everywhere = (
        isinstance(window, int) and window > 0 and {*(kinds or ())} <= {"sliding_attention"}
    )
    return _layout.bounds_of((window - 1, None) if window and everywhere else None)


def _reads_last_position(config: Any) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer = [x for x in rope.values() if isinstance(x, dict)]
    kinds = [x.get("rope_type", "") for x in (rope, *by_layer)]
    return "long_mscale" in rope or any("dynamic" in x or x == "longrope" for x in kinds)
