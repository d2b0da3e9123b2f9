// Reads the latest step of transformers' `generate` on the CPU, straight from its tensors.
//
// After a model's step the caches are cold, and asking each tensor for its shape, strides, dtype
// and address from Python costs several times what the kernel does.
#pragma once

#include <pybind11/pybind11.h>

#include "cpu/readout.h"
#include "tensor_view.h"

namespace ulens {

struct LastStepReader {
  TensorViewer viewer;
  ReadoutArgs like;        // with the batch, V, the spaces and the row's layout of every step
  pybind11::tuple blocks;  // of the spaces
  const cpu::Kernel* kernel;
  int threads;

  // Takes logits [B, T, V], block -> state [B, D] and ids [B, L], and writes B rows at `out`. It
  // returns false, having done nothing, unless all are plain and as `like` has them. DLPack shows
  // neither a lazy negation nor a view of freed memory, which a model's step does not return.
  bool read(pybind11::handle logits, const pybind11::dict& states, pybind11::handle ids,
            uintptr_t out) const {
    ReadoutArgs args = like;
    TensorView seen;
    if (!viewer.view(logits.ptr(), 3, args.batch, seen) || !take(seen, args.logits)) return false;
    args.logits.data = seen.last();
    if (!viewer.view(ids.ptr(), 2, args.batch, seen) || !seen.is_int64()) return false;
    args.tokens = {seen.last(), 8, seen.strides[0]};
    for (int i = 0; i < args.space_count; ++i) {
      PyObject* state = PyDict_GetItem(states.ptr(), PyTuple_GET_ITEM(blocks.ptr(), i));
      if (!viewer.view(state, 2, args.batch, seen) || !take(seen, args.spaces[i].states))
        return false;
    }
    args.out = reinterpret_cast<float*>(out);
    const pybind11::gil_scoped_release unlocked;
    cpu::readout(args, *kernel, threads);
    return true;
  }

 private:
  static bool take(const TensorView& seen, Rows& rows) {
    const auto dtype = seen.float_type();
    const int inner = seen.ndim - 1;
    if (!dtype || seen.shape[inner] != rows.width || seen.strides[inner] != 1) return false;
    rows = {seen.data + seen.byte_offset, *dtype, rows.width, seen.strides[0]};
    return true;
  }
};

}  // namespace ulens
