"""Arguments as integers that Triton cannot specialize on, so that they cause no new compile.

Triton compiles anew for each dtype of a tensor. Within a tuple it also does so for alignment, for
the number 1 and for the size of an integer, whatever `do_not_specialize` says. So a tensor goes as
its address, and each number as an odd one of 63 bits.
"""

import torch
import triton
import triton.language as tl

_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_LARGE = tl.constexpr(2**62)


def space_words(states: torch.Tensor, basis: torch.Tensor) -> tuple[int, ...]:
    """D, K, the address of the basis, and the address, dtype and stride of the states."""
    return words_of(*basis.shape, basis.data_ptr()) + row_words(states)


def row_words(matrix: torch.Tensor | None) -> tuple[int, ...]:
    """The address, the dtype, and the stride."""
    if matrix is None:
        return words_of(0, 0, 0)
    return words_of(matrix.data_ptr(), _DTYPE_CODES[matrix.dtype], matrix.stride(0))


def index_words(vector: torch.Tensor | None) -> tuple[int, ...]:
    """The address, the bytes of an element, and the stride."""
    if vector is None:
        return words_of(0, 0, 0)
    return words_of(vector.data_ptr(), vector.itemsize, vector.stride(0))


def words_of(*numbers: int) -> tuple[int, ...]:
    large = _LARGE.value
    return tuple([large + 2 * number + 1 for number in numbers])


@triton.jit
def numbers_of(words: tl.tuple) -> tl.tuple:
    return [(word - _LARGE) >> 1 for word in words]


@triton.jit
def load_index(words: tl.tuple, row: tl.tensor, absent: tl.tensor) -> tl.tensor:
    address, size, stride = numbers_of(words)
    address += row * stride * size
    index = absent
    if size == 4:
        index = tl.load(address.to(tl.pointer_type(tl.int32))).to(tl.int64)
    elif size == 8:
        index = tl.load(address.to(tl.pointer_type(tl.int64)))
    return index


@triton.jit
def load_floats(address: tl.tensor, dtype: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Float32, with zeros where masked."""
    if dtype == 0:
        x = tl.load(address.to(tl.pointer_type(tl.float32)) + at, mask, 0.0)
    elif dtype == 1:
        x = tl.load(address.to(tl.pointer_type(tl.bfloat16)) + at, mask, 0.0).to(tl.float32)
    else:
        x = tl.load(address.to(tl.pointer_type(tl.float16)) + at, mask, 0.0).to(tl.float32)
    return x


@triton.jit
def load_value(words: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """One element of the matrix with these `row_words`."""
    address, dtype, stride = numbers_of(words)
    return load_floats(address, dtype, row * stride + column, address != 0)
