// A torch tensor's address and layout, in one call that needs neither libtorch nor its headers.
//
// It goes through DLPack's C exchange interface (github.com/dmlc/dlpack), whose layout is fixed
// within major version 1. Only the fields that are used have their names here.
#pragma once

#include <Python.h>

#include <optional>

#include "readout.h"

namespace ulens {

struct TensorView {
  char* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;  // the tensor's own, in elements
  uint64_t byte_offset;

  bool is_int64() const { return code == 0 && bits == 64; }

  std::optional<DType> float_type() const {
    if (code == 2 && bits == 32) return DType::kFloat32;
    if (code == 4 && bits == 16) return DType::kBFloat16;
    if (code == 2 && bits == 16) return DType::kFloat16;
    return std::nullopt;
  }

  // The first row's element at the last index of dimension 1.
  char* last() const { return data + byte_offset + (shape[1] - 1) * strides[1] * (bits / 8); }
};

class TensorViewer {
  struct Exchange {
    uint32_t major, minor;
    void *previous, *allocate, *to_managed, *from_managed;
    int (*view)(void* object, TensorView* out);
  };
  PyTypeObject* type_;
  const Exchange* exchange_;

 public:
  // Takes torch.Tensor, which outlives it. With no such interface there, it views nothing.
  explicit TensorViewer(PyObject* type) : type_(reinterpret_cast<PyTypeObject*>(type)) {
    PyObject* capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    exchange_ = static_cast<Exchange*>(
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : nullptr);
    Py_XDECREF(capsule);
    PyErr_Clear();
    if (exchange_ && (exchange_->major != 1 || !exchange_->view)) exchange_ = nullptr;
  }

  // False unless it is a plain CPU tensor with `ndim` dimensions, `rows` rows and no empty one.
  bool view(PyObject* object, int ndim, int64_t rows, TensorView& out) const {
    if (!exchange_ || !object || Py_TYPE(object) != type_) return false;
    if (exchange_->view(object, &out) != 0) return PyErr_Clear(), false;
    return out.device_type == 1 && out.data && out.ndim == ndim && out.shape[0] == rows &&
           out.shape[1] > 0 && out.shape[ndim - 1] > 0;
  }
};

}  // namespace ulens
