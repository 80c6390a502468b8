"""The oracle's dropout generator, written from its description and sharing no code with Foveate."""

import numpy as np

STEPS = 1 << 16
_WORD = 0xFFFFFFFF


def realised(rate):
    return round(rate * STEPS) / STEPS


def philox(first, second, key, rounds):
    """Philox 2x32, on words held in uint64 arrays."""
    for step in range(rounds):
        round_key = np.uint64((key + step * 0x9E3779B9) & _WORD)
        high, low = np.divmod(first * np.uint64(0xD256D193), np.uint64(1 << 32))
        first, second = high ^ round_key ^ second, low
    return first, second


def kept(rate, state, sequences, heads, len_q, len_k):
    """A bool array (sequences, heads, len_q, len_k) of the weights that survive."""
    axes = (sequences, range(heads), range(len_q), range(len_k))
    sequence, head, query, key = (x.astype(np.uint64) for x in np.ix_(*axes))

    # The seed and then the offset, low word first, turn a sequence and a head into a stream.
    stream = (sequence, head)
    for number in state:
        for shift in (0, 32):
            stream = philox(*stream, number >> shift & _WORD, rounds=5)

    # Positions that differ only in bit 3 share a draw, and take a quarter of it each.
    far_query, far_key = query & np.uint64(8), key & np.uint64(8)
    words = philox(stream[0] ^ (query - far_query), stream[1] ^ (key - far_key), 0, rounds=7)
    high, low = np.divmod(np.where(far_query, words[1], words[0]), np.uint64(STEPS))
    return np.where(far_key, low, high) >= round(rate * STEPS)
