"""The tests of sparse attention and its indexer, on the GPU's kernels."""

# ruff: noqa: F403
from test_sparse import *
from test_sparse_cache import *
from test_top_keys import *
