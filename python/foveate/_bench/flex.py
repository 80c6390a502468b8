"""The GPU suite `flex`: the same functions through PyTorch's FlexAttention and Foveate's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate import flex as ours
from foveate._bench.clocks import Clock, gpu_clock
from foveate._bench.race import Forwards, race
from foveate._bench.results import OURS, Case, Timings
from foveate._bench.training import Heads, both_passes

_SUITE = "flex"
_BLOCK = 128
# PyTorch's own tiles outgrow shared memory with some functions.
_SMALL_TILES = {"BLOCK_M": 64, "BLOCK_N": 64, "num_stages": 2}


class Functions(NamedTuple):
    mask_mod: Callable[..., Any] | None = None
    score_mod: Callable[..., Any] | None = None
    learned: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Row:
    batch: int
    length: int
    dim: int
    functions: Callable[["Row", torch.device], Functions]
    heads: int = 16

    def __str__(self) -> str:
        name = self.functions.__name__.replace("_", " ")
        return f"b{self.batch} s{self.length} h{self.heads} d{self.dim} {name}"


def documents(row: Row, device: torch.device) -> Functions:
    lengths = torch.randint(100, 4000, (row.length // 100,), generator=torch.manual_seed(0))
    owner = torch.bucketize(torch.arange(row.length), lengths.cumsum(0)).to(device)
    return Functions(lambda b, h, i, j: (j <= i) & (owner[i] == owner[j]))


def prefix(row: Row, device: torch.device) -> Functions:
    return Functions(lambda b, h, i, j: (j <= i) | (j < 1500))


def neighbourhood(row: Row, device: torch.device) -> Functions:
    def near(b: Any, h: Any, i: Any, j: Any) -> Any:
        return ((i // 128 - j // 128).abs() <= 8) & ((i % 128 - j % 128).abs() <= 24)

    return Functions(near)


def tenth_of_blocks(row: Row, device: torch.device) -> Functions:
    blocks = -(-row.length // _BLOCK)
    chosen = torch.rand(blocks, blocks, generator=torch.manual_seed(0)) < 0.1
    kept = chosen.fill_diagonal_(True).to(device)
    return Functions(lambda b, h, i, j: kept[i // _BLOCK, j // _BLOCK])


def relative_table(row: Row, device: torch.device, learned: bool = False) -> Functions:
    table = torch.randn(row.heads, 257, device=device, requires_grad=learned)
    return Functions(
        score_mod=lambda score, b, h, i, j: score + table[h, (j - i).clamp(-128, 128) + 128],
        learned=(table,) if learned else (),
    )


def learned_table(row: Row, device: torch.device) -> Functions:
    return relative_table(row, device, learned=True)


def decay(row: Row, device: torch.device) -> Functions:
    gates = torch.rand(row.heads, row.length, device=device).mul(-0.01).cumsum(1)
    return Functions(
        lambda b, h, i, j: j <= i, lambda score, b, h, i, j: score + gates[h, i] - gates[h, j]
    )


ROWS = (
    Row(1, 32768, 128, documents),
    Row(2, 8192, 128, prefix),
    Row(1, 16384, 128, neighbourhood),
    Row(1, 32768, 128, tenth_of_blocks),
    Row(4, 4096, 64, relative_table),
    Row(4, 4096, 64, learned_table),
    Row(2, 8192, 128, decay),
)


def flex(device: torch.device) -> list[Case]:
    cases = [case for row in ROWS for case in attention_cases(row, device, gpu_clock)]
    return [*cases, block_mask_case(Row(1, 131072, 128, documents), device, gpu_clock)]


def attention_cases(row: Row, device: torch.device, clock: Clock) -> list[Case]:
    """The block mask is made outside the timer."""

    def setup() -> tuple[Forwards, Sequence[Tensor]]:
        from torch.nn.attention.flex_attention import flex_attention

        inputs = Heads(row.heads, row.heads, row.dim).random_qkv((row.batch, row.length), device)
        mask_mod, score_mod, learned = row.functions(row, device)
        sizes = (None, None, row.length, row.length, device)
        blocks = None if mask_mod is None else ours.create_block_mask(mask_mod, *sizes)

        def through(attend: Callable[..., Any], **options: Any) -> Tensor:
            q, k, v = (x.transpose(1, 2) for x in inputs)
            out: Tensor = attend(q, k, v, score_mod, blocks, **options)
            return out

        torch.compiler.reset()
        compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
        forwards = {"flex": partial(through, compiled), OURS: partial(through, ours.flex_attention)}
        if score_mod is not None:
            forwards["flex-64"] = partial(through, compiled, kernel_options=_SMALL_TILES)
        return forwards, (*inputs, *learned)

    return both_passes(_SUITE, str(row), setup, None, clock)


def block_mask_case(row: Row, device: torch.device, clock: Clock) -> Case:
    def measure() -> Timings:
        from torch.nn.attention.flex_attention import create_block_mask

        mask_mod = row.functions(row, device).mask_mod

        def counts(create: Callable[..., Any]) -> Tensor:
            mask = create(mask_mod, None, None, row.length, row.length, device)
            return torch.cat((mask.kv_num_blocks, mask.full_kv_num_blocks)).float()

        makers: dict[str, Any] = {
            "flex": torch.compile(create_block_mask),
            OURS: ours.create_block_mask,
        }
        return race({name: partial(counts, make) for name, make in makers.items()}, clock)

    return Case(f"{_SUITE}.block_mask", str(row), measure)
