"""The layers of FlashAttention 2.8.3 that its attention functions are used with."""
