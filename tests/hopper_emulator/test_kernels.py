"""The conformance suite, on the Hopper kernels. conftest.py drops what doesn't suit them."""

# ruff: noqa: F403
from test_built_kernels import *
from test_cache import *
from test_cache_index_data import *
from test_conformance import *
from test_decoding import *
from test_dropout import *
from test_dynamic_mask import *
from test_flash_attn import *
from test_flash_attn_cache import *
from test_fp8 import *
from test_hard_cases import *
from test_index_data import *
from test_layouts import *
from test_long_keys import *
from test_masks import *
from test_merge import *
from test_portable import *
from test_repeatability import *
from test_rules import *
from test_sanitizer import *
from test_schedules import *
from test_sizes import *
from test_splits import *
from test_tall_tiles import *
from test_values import *
