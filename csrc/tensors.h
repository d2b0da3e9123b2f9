// Checked views of torch tensors, which need neither libtorch nor its headers.
//
// They come through DLPack's C exchange interface. After a model's step the caches are cold, and
// asking a tensor for its shape, strides, dtype and address from Python costs more than the kernel.
// DLPack shows neither a lazy negation nor a view of freed memory, which no model's step returns.
// Where a user gives the tensors, Python looks for those.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <stdexcept>
#include <string>

#include "readout.h"
#include ULENS_DLPACK_HEADER

namespace ulens {

// An argument that the kernels cannot take as it is.
struct Unfit : std::invalid_argument {
  Unfit(const char* name, const char* need)
      : std::invalid_argument(std::string(name) + " must " + need + ".") {}
};

inline void require(bool holds, const char* name, const char* need) {
  if (!holds) throw Unfit(name, need);
}

constexpr DLDataType kFloat32{kDLFloat, 32, 1}, kFloat64{kDLFloat, 64, 1};
constexpr DLDataType kFloat16{kDLFloat, 16, 1}, kBFloat16{kDLBfloat, 16, 1};
constexpr DLDataType kInt32{kDLInt, 32, 1}, kInt64{kDLInt, 64, 1};

inline bool has_dtype(const DLTensor& tensor, DLDataType dtype) {
  return tensor.dtype.code == dtype.code && tensor.dtype.bits == dtype.bits &&
         tensor.dtype.lanes == dtype.lanes;
}

// torch.Tensor, and its side of the interface.
struct Torch {
  PyTypeObject* tensor = nullptr;
  const DLPackExchangeAPI* exchange = nullptr;

  // Takes torch.Tensor, which is never unloaded.
  static Torch of(const pybind11::type& type) {
    const pybind11::capsule capsule = type.attr("__dlpack_c_exchange_api__");
    const auto* exchange = capsule.get_pointer<DLPackExchangeAPI>();
    require(exchange->header.version.major == DLPACK_MAJOR_VERSION &&
                exchange->dltensor_from_py_object_no_sync,
            "torch", "give views of its tensors through version 1 of DLPack");
    return {reinterpret_cast<PyTypeObject*>(type.ptr()), exchange};
  }
};

// The tensors of one call, which must all be on the device of the first. Each method throws Unfit
// under the tensor's `name`. A view holds for as long as its tensor lives.
class Tensors {
 public:
  explicit Tensors(const Torch& torch) : torch_(torch) {}

  DLDevice device() const { return *device_; }

  // Floats [N, W], or the last position of [N, T, W]. N goes to `count`, and must equal it unless
  // that is 0.
  Rows rows(pybind11::handle given, const char* name, int64_t& count) {
    const DLTensor seen = view(given, name);
    require(seen.ndim == 2 || seen.ndim == 3, name, "have two or three dimensions");
    require(count == 0 || seen.shape[0] == count, name, "have as many rows as the others");
    count = seen.shape[0];
    const int inner = seen.ndim - 1;
    require(seen.shape[inner] == 1 || seen.strides[inner] == 1, name, "have contiguous rows");
    const bool is_16 = has_dtype(seen, kBFloat16) || has_dtype(seen, kFloat16);
    require(is_16 || has_dtype(seen, kFloat32), name, "be float32, bfloat16 or float16");
    const DType dtype = !is_16                       ? DType::kFloat32
                        : has_dtype(seen, kBFloat16) ? DType::kBFloat16
                                                     : DType::kFloat16;
    return {start(seen, seen.ndim == 3), dtype, seen.shape[inner], seen.strides[0]};
  }

  // Integers [count], or the last column of [count, L]. None gives a view with no data.
  Indices indices(pybind11::handle given, const char* name, int64_t count) {
    if (given.is_none()) return {};
    const DLTensor seen = view(given, name);
    require(seen.ndim <= 2 && seen.shape[0] == count, name, "have one id for each row");
    require(has_dtype(seen, kInt32) || has_dtype(seen, kInt64), name, "be int32 or int64");
    return {start(seen, seen.ndim == 2), seen.dtype.bits / 8, seen.strides[0]};
  }

  // A contiguous tensor of this dtype, with `count` rows. The size of a row goes to `width`, and
  // must equal it unless that is 0. A vector has rows of 1.
  template <class T>
  T* dense(pybind11::handle given, const char* name, DLDataType dtype, int64_t count,
           int64_t& width) {
    const DLTensor seen = view(given, name);
    require(has_dtype(seen, dtype), name, "have another dtype");
    const int64_t own = seen.ndim == 2 ? seen.shape[1] : 1;
    require(seen.ndim <= 2 && seen.shape[0] == count && (width == 0 || own == width), name,
            "have another shape");
    require((own == 1 || seen.strides[1] == 1) && (count == 1 || seen.strides[0] == own), name,
            "be contiguous");
    width = own;
    return reinterpret_cast<T*>(start(seen, false));
  }

  // The stream that torch would queue this thread's next operator on.
  void* stream() const {
    void* stream = nullptr;
    if (torch_.exchange->current_work_stream(device_->device_type, device_->device_id, &stream)) {
      throw pybind11::error_already_set();
    }
    return stream;
  }

 private:
  DLTensor view(pybind11::handle given, const char* name) {
    DLTensor seen;
    require(Py_TYPE(given.ptr()) == torch_.tensor, name, "be a torch.Tensor, and of no subclass");
    const bool failed = torch_.exchange->dltensor_from_py_object_no_sync(given.ptr(), &seen);
    if (failed) PyErr_Clear();
    require(!failed && seen.data && seen.ndim > 0, name, "be dense, and have memory of its own");
    for (int i = 0; i < seen.ndim; ++i) require(seen.shape[i] > 0, name, "not be empty");
    if (!device_) device_ = seen.device;
    require(seen.device.device_type == device_->device_type &&
                seen.device.device_id == device_->device_id,
            name, "be on the device of the logits");
    return seen;
  }

  // The first element, or that at the last index of dimension 1.
  static char* start(const DLTensor& seen, bool at_last) {
    const int64_t skipped = at_last ? (seen.shape[1] - 1) * seen.strides[1] : 0;
    return static_cast<char*>(seen.data) + seen.byte_offset + skipped * (seen.dtype.bits / 8);
  }

  const Torch& torch_;
  std::optional<DLDevice> device_;
};

}  // namespace ulens
