// ulens_fast._native. It trusts its arguments: ulens_fast/ops checks them and owns the memory.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <tuple>
#include <utility>

#include "cpu/readout.h"
#include "cuda/readout.h"
#include "llama_tap.h"

namespace py = pybind11;

namespace {

// (address, dtype, width, stride)
using RowsTuple = std::tuple<uintptr_t, int, int64_t, int64_t>;

ulens::Rows to_rows(const RowsTuple& rows) {
  const auto [address, dtype, width, stride] = rows;
  return {reinterpret_cast<const void*>(address), static_cast<ulens::DType>(dtype), width, stride};
}

ulens::ReadoutArgs to_args(int64_t batch, const RowsTuple& logits, const RowsTuple& hidden,
                           uintptr_t basis, int directions, uintptr_t out) {
  return {batch,           to_rows(logits),
          to_rows(hidden), reinterpret_cast<const float*>(basis),
          directions,      reinterpret_cast<float*>(out)};
}

void cpu_readout(int64_t batch, const RowsTuple& logits, const RowsTuple& hidden, uintptr_t basis,
                 int directions, uintptr_t out, size_t instruction_set, int threads) {
  ulens::cpu::readout(to_args(batch, logits, hidden, basis, directions, out),
                      *ulens::cpu::instruction_sets().at(instruction_set).kernel, threads);
}

py::list cpu_instruction_sets() {
  py::list names;
  for (const auto& set : ulens::cpu::instruction_sets()) names.append(set.name);
  return names;
}

#ifdef ULENS_HAS_CUDA
void cuda_readout(int64_t batch, const RowsTuple& logits, const RowsTuple& hidden, uintptr_t basis,
                  int directions, uintptr_t out, uintptr_t tickets, uintptr_t partials, int device,
                  int multiprocessors, uintptr_t stream) {
  ulens::cuda::readout(to_args(batch, logits, hidden, basis, directions, out),
                       {reinterpret_cast<unsigned*>(tickets), reinterpret_cast<double*>(partials)},
                       device, multiprocessors, reinterpret_cast<void*>(stream));
}

int64_t cuda_partials_per_row(int dtype, int64_t vocabulary, int64_t width, int directions) {
  return ulens::cuda::partials_per_row(static_cast<ulens::DType>(dtype), vocabulary, width,
                                       directions);
}
#endif

void define_llama_tap(py::module_& module) {
  using Tap = ulens::LlamaTap;
  py::class_<Tap>(module, "LlamaTap")
      .def(py::init([](uintptr_t name_of, uintptr_t bytes_of, uintptr_t copy_out) {
        return Tap{reinterpret_cast<decltype(Tap::name_of)>(name_of),
                   reinterpret_cast<decltype(Tap::bytes_of)>(bytes_of),
                   reinterpret_cast<decltype(Tap::copy_out)>(copy_out),
                   {},
                   {}};
      }))
      .def("watch", &Tap::watch)
      .def("callback",
           [](Tap& tap) {
             return std::pair(reinterpret_cast<uintptr_t>(&Tap::on_node),
                              reinterpret_cast<uintptr_t>(&tap));
           })
      .def("copy", [](const Tap& tap, size_t place) {
        const auto& copy = tap.copies.at(place);
        return std::pair(reinterpret_cast<uintptr_t>(copy.data()), copy.size());
      });
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("cpu_readout", &cpu_readout, py::call_guard<py::gil_scoped_release>());
  module.def("cpu_instruction_sets", &cpu_instruction_sets);
  define_llama_tap(module);
#ifdef ULENS_HAS_CUDA
  module.def("cuda_readout", &cuda_readout, py::call_guard<py::gil_scoped_release>());
  module.def("cuda_partials_per_row", &cuda_partials_per_row);
#endif
  module.attr("has_cuda") = py::hasattr(module, "cuda_readout");
#ifdef _OPENMP
  module.attr("cpu_threaded") = true;
#else
  module.attr("cpu_threaded") = false;
#endif
}
