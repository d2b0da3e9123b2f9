"""`ReadoutArgs` of csrc/readout.h, for kernels that the tests build outside the extension."""

import struct

from ulens_fast.ops.arguments import DTYPE_CODES, MAX_SPACES


def rows(matrix):
    if matrix is None:
        return 0, 0, 0, 0
    return matrix.data_ptr(), DTYPE_CODES[matrix.dtype], matrix.shape[1], matrix.stride(0)


def indices(vector):
    return (0, 0, 0) if vector is None else (vector.data_ptr(), vector.itemsize, vector.stride(0))


def words_of(inputs, values):
    """Takes plain inputs. Every field of the struct has 64 bits."""
    bits, scores = inputs.stage or (0, None)
    words = [len(inputs.logits), *rows(inputs.logits), *indices(inputs.tokens)]
    words += [*indices(inputs.places), len(inputs.states[0]) if inputs.states else 0]
    words += [values.data_ptr(), values.shape[1], inputs.tail, indices(inputs.first_choices)[0]]
    words += [*rows(scores), *rows(inputs.temperatures), bits, inputs.only_tail, len(inputs.bases)]
    for state, basis in zip(inputs.states, inputs.bases, strict=True):
        words += [*rows(state), basis.data_ptr(), basis.shape[1]]
    words += [0] * 6 * (MAX_SPACES - len(inputs.bases))
    return struct.pack(f"{len(words)}q", *words)
