"""Records the calls that the back ends make of Foveate."""

import contextlib
from dataclasses import dataclass, field
from unittest import mock

import foveate


@dataclass
class Seen:
    """The query lengths of each call, but for those that warm up."""

    over_cache: list = field(default_factory=list)
    causal_over_tokens: list = field(default_factory=list)
    full_over_tokens: list = field(default_factory=list)
    schedules: list = field(default_factory=list)  # of each call over a cache, or None

    def has_mixed_step(self):
        return any(1 in lengths and max(lengths) > 1 for lengths in self.over_cache)


def variant(q, k, v, options):
    """What chooses a call's GPU kernels, beside its sizes."""
    given = frozenset(x for x in options if options[x] is not None) - {"out", "schedule"}
    flags = options["causal"], options["batch_invariant"], v.data_ptr() == k.data_ptr()
    return q.dtype, k.dtype, q.size(-1), v.size(-1), given, flags


@contextlib.contextmanager
def watching():
    """Also fails any call for which a GPU would have had to compile a kernel."""
    seen, warm, warming = Seen(), set(), []
    real = {name: getattr(foveate, name) for name in ("attention", "attention_with_cache")}
    real_warm_up = foveate.warm_up

    def warm_up(*arguments, **options):
        warming.append(True)
        try:
            return real_warm_up(*arguments, **options)
        finally:
            warming.pop()

    def watched(name):
        def call(q, k, v, *lengths, **options):
            if warming:
                warm.add(variant(q, k, v, options))
            else:
                assert variant(q, k, v, options) in warm
                plain = seen.causal_over_tokens if options["causal"] else seen.full_over_tokens
                calls = seen.over_cache if lengths else plain
                calls.append(options["cu_seqlens_q"].diff().tolist())
                if lengths:
                    seen.schedules.append(options.get("schedule"))
            return real[name](q, k, v, *lengths, **options)

        return call

    with mock.patch.multiple(foveate, warm_up=warm_up, **{name: watched(name) for name in real}):
        yield seen
