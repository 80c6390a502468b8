from collections.abc import Callable, Collection, Mapping, Sequence

from torch import Tensor

from foveate._call._options import Options

class LayoutError(NotImplementedError):
    """The back end would serve the problem with other strides or alignment. Nothing was written."""

def run(
    tensors: dict[str, Tensor],
    options: Options,
    gpu: int,
    stream: int,
    threads: int,
    backend: int,
    schedule: int,
    warms_up: bool,
    allocate: Callable[[Tensor, int], Tensor],
    heads_first: bool,
    /,
) -> str:
    """Plans and runs one pass, backward if there is a `dout`, and returns the plan's summary.

    `tensors` has the names of `foveate_problem`'s fields. `gpu` is a CUDA device index, or -1 for
    the CPU. `allocate(q, size)` gives that many bytes on q's device, if the plan needs any. With
    `warms_up` it first loads every kernel of the problem's variant. With `heads_first`, q, k, v and
    out are (batch, heads, length, dim).
    """

def are_plain(tensors: Collection[object], /) -> bool:
    """True only if each is a plain strided tensor whose memory holds its values.

    It is always False on a release of PyTorch without DLPack's C interface.
    """

def lie_apart(out: Tensor, others: Collection[Tensor], /) -> bool:
    """True only if none of the others lies within the addresses that `out` spans. Likewise."""

def outline(tensors: dict[str, Tensor], out: Tensor | None, grad_enabled: bool, /) -> bytes | None:
    """Their devices, dtypes, layouts and alignments, and which of them start at one address.

    It is None unless all are plain, none needs a gradient, and `out` lies apart from the others.
    """

def fill_schedule(
    tensors: dict[str, Tensor],
    options: Options,
    gpu: int,
    stream: int,
    threads: int,
    backend: int,
    schedule: int,
    warms_up: bool,
    allocate: Callable[[Tensor, int], Tensor],
    /,
) -> Tensor:
    """Plans as `run` does, and fills and returns `step_schedule`, or int8 from `allocate`."""

def mask_summary_words(shape: Sequence[int], /) -> int:
    """How many int32 the summary of a mask of this shape takes."""

def summarize_mask(mask: Tensor, summary: Tensor, gpu: int, stream: int, threads: int, /) -> None:
    """Fills `summary`, which is contiguous and on the mask's device."""

def merge(
    tensors: Mapping[str, Tensor | Sequence[Tensor]], gpu: int, stream: int, threads: int, /
) -> None:
    """Runs a merge, backward if there is a `dout`. The names are `foveate_merge_problem`'s."""

def sparse_attention(
    tensors: dict[str, Tensor],
    options: Sequence[object],
    gpu: int,
    stream: int,
    threads: int,
    backend: int,
    allocate: Callable[[Tensor, int], Tensor] | None,
    /,
) -> str:
    """Like `run`, for a `foveate_sparse_problem`. Without `allocate` it only plans."""

def top_keys(
    tensors: dict[str, Tensor],
    options: Sequence[object],
    gpu: int,
    stream: int,
    threads: int,
    backend: int,
    allocate: Callable[[Tensor, int], Tensor] | None,
    /,
) -> str:
    """Likewise, for a `foveate_top_keys_problem`."""

def system_report() -> str:
    """A JSON report of the devices, back ends, compiler and kernel cache. Loads the driver."""

def cpu_limits(memory: Tensor, threads: int, /) -> tuple[float, float]:
    """One sample of the CPU's peak FLOP/s for the tensor's dtype, and of bytes/s in reading it."""

def add_library_folder(folder: bytes, /) -> None:
    """Adds a folder in which to look for NVRTC."""

def clear_plans() -> None:
    """Empties the plan cache."""

def version() -> str:
    """The library's version."""

class Flex:
    """Holds a foveate_flex, for the key "flex" of `run`. The caller keeps its tensors alive."""

    def __init__(
        self,
        like: Tensor,
        graph: str,
        tensors: list[Tensor],
        gradients: list[Tensor | None],
        integers: Sequence[int],
        reals: Sequence[float],
        lists: list[Tensor],
        block_size_q: int,
        block_size_k: int,
        /,
    ) -> None: ...

def classify_blocks(
    flex: Flex, len_q: int, len_k: int, states: Tensor, gpu: int, stream: int, threads: int, /
) -> None:
    """Fills `states`, as foveate_classify_blocks does."""
