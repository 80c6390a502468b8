"""The problems whose plans are compared, and the few of them whose kernels are compiled."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

# Stands for a pointer to something other than a tensor.
POINTER = 1 << 50


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0  # of its address from an aligned one, in bytes


@dataclass(frozen=True)
class Problem:
    """`fields` are those of the C API's struct. A string is a constant, less its FOVEATE_."""

    name: str
    call: Literal["attend", "merge", "summarize"]
    fields: dict[str, object]


def floats(*shape: int) -> Tensor:
    return Tensor("FLOAT32", shape)


def ints(*shape: int) -> Tensor:
    return Tensor("INT32", shape)


def attention(name: str, usual_dtype: str) -> Problem:
    """Makes the problem that `name` spells: a pass, sizes, and words from `_rules` and `_cache`.

    The sizes are b (batch), q and k (lengths), h and g (heads and KV heads), d and v (head dims).
    With "packed", the lengths are those of the whole batch.
    """
    direction, *parts = name.split()
    sizes = {part[0]: int(part[1:]) for part in parts if part[1:].isdigit()}
    words = [part for part in parts if not part[1:].isdigit()]
    b, q, h, d = (sizes[letter] for letter in "bqhd")
    k, g, v = sizes.get("k", q), sizes.get("g", h), sizes.get("v", d)
    dtype = "FLOAT32" if "fp32" in words else "FLOAT16" if "fp16" in words else usual_dtype
    batch = () if "packed" in words else (b,)
    shapes = {"q": (q, h, d), "k": (k, g, d), "v": (k, g, v), "out": (q, h, v)}
    tensors = {key: Tensor(dtype, batch + shape) for key, shape in shapes.items()}
    fields: dict[str, object] = {**tensors, "lse": floats(*batch, h, q)}
    if "packed" in words:
        fields |= {"cu_seqlens_q": ints(b + 1), "cu_seqlens_k": ints(b + 1)}
    if direction != "infer":
        fields["softmax_state"] = floats(*batch, h, q, 2)
        if dtype != "FLOAT32":
            fields["out_residual"] = replace(tensors["out"], dtype="INT8")
    if direction == "bwd":
        fields |= {"direction": "BACKWARD", **{f"d{key}": x for key, x in tensors.items()}}

    known = _rules(tensors, b, batch) | _cache(tensors, b, k, words)
    for word in words:
        if word not in ("packed", "fp16", "fp32"):
            fields |= known[word]
    for gradient in ("dbias", "dsinks", "dkey_scores", "dlse") if direction != "bwd" else ():
        fields.pop(gradient, None)
    return Problem(name, "attend", {key: x for key, x in fields.items() if x is not None})


def _rules(x: dict[str, Tensor], b: int, batch: tuple[int, ...]) -> dict[str, dict[str, object]]:
    (q, h, _), (k, g, _), dtype = x["q"].shape[-3:], x["k"].shape[-3:], x["q"].dtype
    bias, mask = Tensor(dtype, (1, h, q, k)), Tensor("BOOL", (1, 1, q, k))
    scores = floats(*batch, g, k)
    fp8 = {key: replace(x[key], dtype="FLOAT8_E4M3") for key in "qkv"}
    fp8["out"] = replace(x["out"], dtype="BFLOAT16")
    return {
        "causal": {"causal": 1},
        "window": {"causal": 1, "window_left": 1023},
        "band": {"window_left": 100, "window_right": 50},
        "chunk": {"causal": 1, "chunk": 512},
        "negative": {"scale": -0.125},
        "lengths": {"seqlens_q": ints(b), "seqlens_k": ints(b)},
        "softcap": {"softcap": 2.0},
        "alibi": {"alibi_slopes": floats(1, h)},
        "dropout": {"dropout": 0.1, "dropout_state": POINTER},
        "sinks": {"sinks": floats(h), "dsinks": floats(h)},
        "bias": {"bias": bias},
        "dbias": {"bias": bias, "dbias": bias},
        "keybias": {"bias": floats(b, 1, 1, k), "dbias": floats(b, 1, 1, k)},
        "mask": {"mask": mask},
        "summary": {"mask": mask, "mask_summary": POINTER},
        "weights": {"weights": Tensor(dtype, (b, h, q, k))},
        "dlse": {"dlse": floats(*batch, h, q)},
        "dynamic": {"keep": 2048, "key_scores": scores, "dkey_scores": scores},
        "keymask": {"key_mask": Tensor("BOOL", (b, k))},
        "fp8": fp8 | {f"{key}_scale": floats(b, g) for key in "qkv"},
        "deterministic": {"deterministic": 1},
        "invariant": {"batch_invariant": 1},
        "splits": {"splits": 4},
        "single": {"schedule": "SCHEDULE_SINGLE_TILE"},
        "static": {"schedule": "SCHEDULE_STATIC_PERSISTENT"},
        "tickets": {"schedule": "SCHEDULE_DYNAMIC_PERSISTENT"},
    }


def _cache(x: dict[str, Tensor], b: int, k: int, words: list[str]) -> dict[str, dict[str, object]]:
    """The other words here go with one of the first four."""
    q = x["q"]

    def cache(rows: int, capacity: int) -> dict[str, object]:
        dtype = "FLOAT8_E4M3" if "fp8kv" in words else q.dtype
        offset = 8 if "unaligned" in words else 0
        held = {key: Tensor(dtype, (rows, capacity, *x[key].shape[-2:]), offset) for key in "kv"}
        return {**held, "cache_seqlens": ints(b), "cu_seqlens_k": None}

    new = {f"{key}_new": replace(q, shape=q.shape[:-2] + x[key].shape[-2:]) for key in "kv"}
    angles = floats(k, q.shape[-1] // 2)
    return {
        "cache": cache(b, k),
        "page16": cache(b * k // 16, 16) | {"page_table": ints(b, k // 16)},
        "page1": cache(b * k, 1) | {"page_table": ints(b, k)},
        "page256": cache(b * k // 256, 256) | {"page_table": ints(b, k // 256)},
        "fp8kv": {"k_scale": floats(1, 1), "v_scale": floats(1, 1)},
        "fp8q": {
            "q": replace(q, dtype="FLOAT8_E4M3"),
            "out": replace(x["out"], dtype="BFLOAT16"),
            "q_scale": floats(1, 1),
        },
        "scheduled": {"scheduled": 1, "step_schedule": POINTER, "step_schedule_size": 1 << 30},
        "unaligned": {},
        "latent": {"v": None},
        "rows": {"cache_rows": ints(b), "leftpad": ints(b)},
        "append": {**new, "cu_seqlens_new": ints(b + 1) if "packed" in words else None},
        "rotary": {"rotary_cos": angles, "rotary_sin": angles},
    }


def merge(direction: str, parts: int, dtype: str) -> Problem:
    out, lse = Tensor(dtype, (2, 300, 8, 128)), floats(2, 8, 300)
    fields: dict[str, object] = {"parts": parts, "outs": [out] * parts, "lses": [lse] * parts}
    if direction == "bwd":
        fields |= {"direction": "BACKWARD", "dout": out, "douts": [out] * parts}
        fields["dlses"] = [lse] * parts
    else:
        fields |= {"out": out, "lse": lse}
    return Problem(f"merge {direction} {parts} {dtype.lower()}", "merge", fields)


def both(*names: str) -> list[str]:
    return [f"{direction} {name}" for name in names for direction in ("fwd", "bwd")]


# The shapes by which the library is measured against others.
BENCHMARKS = [
    *both(
        *(
            f"b{32768 // q} q{q} h{2048 // d} d{d}{rule}"
            for d, rule, q in product((64, 128, 256), ("", " causal"), (1024, 4096, 16384))
        ),
        "b2 q8192 h32 g8 d128 causal",
        "b35 q33000 h32 g8 d128 packed causal",
        "b256 q39000 h32 g8 d128 packed causal",
        *(f"b4 q4096 h16 d128 {rule}" for rule in ("bias", "dbias", "mask", "window")),
        *(
            f"b4 q4096 h16 d128 causal {rule}"
            for rule in ("alibi", "softcap", "deterministic", "dropout")
        ),
        *(f"b1 q{q} h16 g8 d128 causal dynamic" for q in (8192, 32768, 131072)),
    ),
    *(
        f"infer b{b} q1 k{k} h32 g8 d128 {cache}"
        for b, k in ((1, 4096), (1, 131072), (8, 32768), (64, 4096), (256, 1024), (64, 65536))
        for cache in ("cache", "page16")
    ),
    "infer b1 q1 k128 h8 d128",
]

# Hopper's code paths that the benchmarks miss.
HOPPER_PATHS = [
    "fwd b2 q100 h8 d64 fp16 band",
    "bwd b4 q4096 h16 d64 fp16 deterministic sinks",
    "fwd b2 q1000 h8 d72 v40 negative keybias weights",
    "bwd b2 q1000 h8 d72 v40 negative keybias",
    "bwd b2 q2048 h8 d192 v128 causal dropout softcap",
    "bwd b1 q2048 h16 g2 d128 causal",
    "bwd b2 q4096 h8 d64 causal dynamic deterministic",
    "infer b4 q4096 h16 d128 causal fp8",
    "infer b4 q512 k8192 h32 g8 d128 causal page16 append rotary",
    "infer b4 q512 k8192 h32 g8 d128 causal page16 fp8kv splits",
    "infer b8 q1 k8192 h32 g8 d64 mask dropout splits",
    "infer b8 q4 k8192 h32 g8 d128 causal cache fp8kv softcap alibi",
    "infer b8 q1 k8192 h16 g1 d576 v512 page256 latent",
    "infer b8 q1 k8192 h128 g1 d576 v512 page256 latent",
    "infer b64 q64 k8192 h32 g8 d128 causal packed page16",
    "infer b64 q64 k8192 h16 g2 d256 causal packed page16 scheduled",
    "infer b64 q2111 k8192 h32 g8 d128 causal packed page16 scheduled",
    "infer b64 q2111 k8192 h32 g8 d128 causal packed page1",
    "infer b64 q2111 k8192 h32 g8 d128 causal packed page16 fp8kv fp8q",
]

# Every kernel of the portable family, once.
PORTABLE_KERNELS = [
    *both("b2 q4096 h8 d64 causal"),
    "bwd b2 q1000 h8 d64 fp16 deterministic dbias mask sinks",
    "bwd b2 q4096 h8 d64 causal dynamic",
    "infer b4 q512 k8192 h32 g8 d64 causal page16 append rotary splits",
]

PORTABLE_PATHS = [
    *both("b2 q4096 h8 d128 causal", "b2 q1000 h8 d64 fp32"),
    "fwd b2 q1000 h8 d72 v40 fp16 softcap alibi dropout bias mask weights",
    "bwd b2 q1000 h8 d256 softcap alibi dropout",
    "fwd b2 q4096 h8 d64 causal dynamic",
    "infer b8 q1 k8192 h32 g8 d128 cache fp8kv",
    "infer b8 q1 k8192 h128 g1 d576 v512 page256 latent",
    "infer b2 q1000 h8 d64 causal fp8",
]

# What Hopper's family leaves to the portable one.
FALLING_THROUGH = ["bwd b2 q1000 h8 d64 fp32", "fwd b2 q1000 h8 d64 fp32"]


def _attentions(names: Iterable[str], target: str) -> list[Problem]:
    dtype = "FLOAT16" if target == "sm_75" else "BFLOAT16"  # which that chip lacks
    return [attention(name, dtype) for name in dict.fromkeys(names)]


def covering_set(target: str) -> list[Problem]:
    """It must launch every entry that the grid does, whose parameters' size it supplies."""
    if target == "sm_90a":
        names = BENCHMARKS + HOPPER_PATHS + FALLING_THROUGH
    else:
        names = PORTABLE_KERNELS + ([] if target == "sm_90" else PORTABLE_PATHS)
    return [*_attentions(names, target), merge("fwd", 2, "FLOAT16")]


def _grid_names() -> Iterator[str]:
    yield from BENCHMARKS + HOPPER_PATHS + FALLING_THROUGH + PORTABLE_KERNELS + PORTABLE_PATHS
    lengths = (
        *("b1 q1 k1", "b3 q77 k333", "b64 q256", "b2 q2048", "b1 q128 k32768", "b2 q5000 k700"),
        *("b2 q64 k0", "b7 q9000 packed", "b300 q20000 packed", "b8 q1500 lengths"),
    )
    dims = ("d32", "d64", "d96", "d128", "d192 v128", "d256")
    for size, dim, rule in product(lengths, dims, ("", " causal")):
        yield from both(f"{size} h16 g4 {dim}{rule}")
    rules = (
        *("fp16", "fp32", "window", "band", "chunk", "negative", "softcap", "alibi", "dropout"),
        *("sinks", "bias", "dbias", "keybias", "mask", "summary", "dlse", "deterministic"),
        *("single", "static", "tickets", "dynamic", "causal dynamic keymask softcap"),
    )
    for size, dim, rule in product(("b2 q300", "b8 q4096"), ("d64", "d128", "d256"), rules):
        yield from both(f"{size} h16 g4 {dim} {rule}")
    for rule in "causal dynamic", "causal deterministic", "single", "static", "tickets", "alibi":
        yield from both(f"b7 q9000 h16 g4 d128 packed {rule}")
    for size, dim in product(("b2 q300", "b2 q1 k9000", "b8 q4096"), ("d64", "d128", "d256")):
        for rule in "fp8", "fp8 causal softcap", "splits", "invariant", "weights":
            yield f"infer {size} h16 g4 {dim} {rule}"

    steps = ("b1 q1", "b48 q1", "b600 q1", "b8 q4", "b2 q700", "b16 q2000 packed")
    for step, cache in product(steps, ("cache", "page16", "page256")):
        for heads in "h32 g8 d128", "h8 d64", "h16 g1 d256", "h128 g1 d576 v512 latent":
            yield f"infer {step} k8192 {cache} causal {heads}"
        for rule in (
            *("fp8kv", "append", "append rotary", "window", "chunk", "softcap sinks", "splits"),
            *("invariant", "unaligned", "rows", "fp32", "tickets", "causal scheduled"),
        ):
            yield f"infer {step} k8192 h32 g8 d128 {cache} {rule}"


def grid(target: str) -> list[Problem]:
    masks = (1, 1, 4096, 4096), (3, 8, 77, 333), (2, 1, 1, 9000)
    return [
        *_attentions(_grid_names(), target),
        *(merge(*each) for each in product(("fwd", "bwd"), (2, 16, 40), ("FLOAT16", "FLOAT32"))),
        *(
            Problem(f"summarize {shape}", "summarize", {"mask": Tensor("BOOL", shape)})
            for shape in masks
        ),
    ]
