"""Where each tensor of a call has its batch and its heads, along which the work is independent."""

from typing import NamedTuple


class Axes(NamedTuple):
    """Axes count from the first, in the ranks of the C API."""

    rank: int
    batch: int | None = None  # or the tokens, if packed
    heads: int | None = None
    shares_batch: bool = False  # A size of 1 serves every sequence.
    shares_heads: bool = False
    grouped: bool = False  # It may have the heads of the keys.


_PLANE = Axes(4, 0, 1, shares_batch=True, shares_heads=True, grouped=True)
_ANY_BATCH = {
    **dict.fromkeys(("mask", "bias", "dbias"), _PLANE),
    **dict.fromkeys(("q_scale", "k_scale", "v_scale"), _PLANE._replace(rank=2)),
    **dict.fromkeys(("seqlens_q", "seqlens_k"), Axes(1, 0)),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "dropout_state", "mask_summary"), Axes(1)),
    "alibi_slopes": Axes(2, 0, 1, shares_batch=True),
    "key_mask": Axes(2, 0, shares_batch=True),
    **dict.fromkeys(("sinks", "dsinks"), Axes(1, None, 0)),
    "weights": Axes(4, 0, 1),
}


def _table(rows: Axes, statistics: Axes) -> dict[str, Axes]:
    return {
        **_ANY_BATCH,
        **dict.fromkeys(("q", "dq", "out", "dout", "out_residual"), rows),
        **dict.fromkeys(("k", "v", "dk", "dv"), rows._replace(grouped=True)),
        **dict.fromkeys(("lse", "dlse", "max_scores"), statistics),
        "qkv": Axes(rows.rank + 1, 0, rows.rank - 1),
        "kv": Axes(rows.rank + 1, 0, rows.rank - 1, grouped=True),
        "key_scores": statistics._replace(grouped=True),
        "softmax_state": statistics._replace(rank=statistics.rank + 1),
    }


DENSE = _table(Axes(4, 0, 2), Axes(3, 0, 1))
PACKED = _table(Axes(3, 0, 1), Axes(2, 1, 0))
