// A torch device on host memory, of which there are two. It computes real numbers with the CPU's
// operators, refuses to mix devices as CUDA does, and counts launches and syncs.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>

extern "C" {
long launches = 0, syncs = 0;
}

namespace {

using namespace at;
using std::optional;

constexpr auto kType = DeviceType::PrivateUse1;
const DispatchKeySet kKeys(DispatchKey::PrivateUse1);
thread_local DeviceIndex current = 0;
thread_local bool inside_an_operator = false;  // whose own copies do not count

// Everything is done at once, so a stream or an event has nothing to wait for.
struct Guard : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return 2; }
  Device getDevice() const override { return {kType, current}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
  bool isStreamCapturing(const Stream&) const override { return false; }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks : PrivateUse1HooksInterface {
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isAvailable() const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  bool isBuilt() const override { return true; }
};
const bool has_hooks = (RegisterPrivateUse1HooksInterface(new Hooks), true);

struct HostMemory : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    // As floats these are NaN, which shows a read before the write. Huge ones stay untouched.
    if (data && bytes < size_t{1} << 30) std::memset(data, 0xff, bytes);
    return {data, data, c10::free_cpu, Device(kType, current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
} memory;
REGISTER_ALLOCATOR(kType, &memory);

Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                   tensor.options().device(kCPU));
}

Tensor make_empty(IntArrayRef sizes, optional<ScalarType> dtype, optional<Layout>,
                  optional<Device> device, optional<bool>, optional<MemoryFormat> format) {
  const OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &memory, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor make_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype,
                    optional<Layout>, optional<Device> device, optional<bool>) {
  const OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &memory, kKeys,
                                           c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const size_t bytes = (tensor.numel() + tensor.storage_offset()) * tensor.itemsize();
  StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  if (bytes > storage->nbytes()) {
    const DeviceGuard guard(tensor.device());
    DataPtr larger = memory.allocate(bytes);
    if (storage->nbytes()) std::memcpy(larger.get(), storage->data(), storage->nbytes());
    storage->set_data_ptr_noswap(std::move(larger));
    storage->set_nbytes(bytes);
  }
  return tensor;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!inside_an_operator) ++launches, syncs += !non_blocking && (from.is_cpu() || to.is_cpu());
  if (to.numel()) on_host(to).copy_(on_host(from));
  return to;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, to.resize_(from.sizes()), false);
}

Scalar item_of(const Tensor& tensor) {
  syncs += !inside_an_operator;
  return on_host(tensor).item();
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes,
                    IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

Tensor& set_whole_storage(Tensor& tensor, Storage storage) {
  const int64_t size = storage.nbytes() / tensor.itemsize();
  return set_storage(tensor, storage, 0, {size}, {1});
}

// Counts an operator, and requires its tensors to be on one device. As on a GPU, a number or an
// index may be on the host, and the index then costs a sync.
void count_and_check(const std::string& name, ArrayRef<IValue> arguments) {
  ++launches;
  syncs += name == "aten::nonzero" || name == "aten::masked_select" || name == "aten::equal";
  optional<Device> seen;
  const auto check = [&](const Tensor& tensor) {
    if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0)) return;
    TORCH_CHECK(!seen || *seen == tensor.device(), name, " got tensors on ", *seen, " and ",
                tensor.device());
    seen = tensor.device();
  };
  for (const IValue& argument : arguments) {
    TORCH_CHECK(!argument.isGenerator(), name, " got a generator of the host");
    if (argument.isTensor()) {
      check(argument.toTensor());
    } else if (argument.isTensorList()) {
      for (const Tensor& tensor : argument.toTensorVector()) check(tensor);
    } else if (argument.isOptionalTensorList()) {
      for (const auto& index : argument.toOptionalTensorVector()) {
        if (index && index->defined()) index->is_cpu() ? void(++syncs) : check(*index);
      }
    }
  }
}

void run_on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  if (!inside_an_operator) {
    count_and_check(schema.name(), torch::jit::last(stack, schema.arguments().size()));
  }
  const struct Inside {
    const bool before = std::exchange(inside_an_operator, true);
    ~Inside() { inside_an_operator = before; }
  } inside;
  native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", make_empty);
  library.impl("empty_strided", make_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("_local_scalar_dense", item_of);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", set_whole_storage);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("unfold", native::unfold);
  library.impl("_reshape_alias", native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_the_cpu>());
}
