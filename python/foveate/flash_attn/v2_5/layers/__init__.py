"""The layers of FlashAttention 2.5.7 that its attention functions are used with."""
