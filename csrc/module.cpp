// ulens_fast._native. The kernels trust their arguments: ulens_fast/ops checks them and owns the
// memory.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>
#include <utility>

#include "cpu/readout.h"
#include "cuda/readout.h"
#include "last_step.h"
#include "llama_tap.h"
#include "row_log.h"

namespace py = pybind11;

namespace {

// The words end with the last space that is in use.
ulens::ReadoutArgs to_args(std::string_view words) {
  ulens::ReadoutArgs args{};
  std::memcpy(&args, words.data(), std::min(words.size(), sizeof args));
  return args;
}

void cpu_readout(std::string_view words, size_t instruction_set, int threads) {
  ulens::cpu::readout(to_args(words), *ulens::cpu::instruction_sets().at(instruction_set).kernel,
                      threads);
}

py::list cpu_instruction_sets() {
  py::list names;
  for (const auto& set : ulens::cpu::instruction_sets()) names.append(set.name);
  return names;
}

#ifdef ULENS_HAS_CUDA
void cuda_readout(std::string_view words, uintptr_t tickets, uintptr_t partials, int device,
                  int multiprocessors, uintptr_t stream) {
  ulens::cuda::readout(to_args(words),
                       {reinterpret_cast<unsigned*>(tickets), reinterpret_cast<double*>(partials)},
                       device, multiprocessors, reinterpret_cast<void*>(stream));
}

int64_t cuda_partials_per_row(std::string_view words) {
  return ulens::cuda::partials_per_row(to_args(words));
}
#endif

void define_last_step_reader(py::module_& module) {
  using Reader = ulens::LastStepReader;
  py::class_<Reader>(module, "LastStepReader")
      .def(py::init([](py::type tensor, std::string_view words, py::tuple blocks,
                       size_t instruction_set, int threads) {
        return Reader{ulens::TensorViewer(tensor.ptr()), to_args(words), blocks,
                      ulens::cpu::instruction_sets().at(instruction_set).kernel, threads};
      }))
      .def("read", &Reader::read);
}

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

void define_row_log(py::module_& module) {
  using Log = ulens::RowLog;
  using Integers = py::array_t<int64_t, py::array::c_style>;
  const auto add = [](Log& log, const py::array_t<float, py::array::c_style>& rows,
                      const Integers& keys, const Integers& positions,
                      const std::optional<Integers>& tokens) {
    const py::ssize_t count = keys.size();
    if (rows.size() != count * static_cast<py::ssize_t>(log.width) || positions.size() != count ||
        (tokens && tokens->size() != count)) {
      throw py::value_error("A step needs one row, position and token for each key.");
    }
    log.add(count, rows.data(), keys.data(), positions.data(), tokens ? tokens->data() : nullptr);
  };
  // As id() of each, for keys.
  module.def("identities", [](const py::list& objects) {
    Integers ids(objects.size());
    std::transform(objects.begin(), objects.end(), ids.mutable_data(),
                   [](py::handle object) { return reinterpret_cast<intptr_t>(object.ptr()); });
    return ids;
  });
  py::class_<Log>(module, "RowLog").def(py::init<size_t>()).def("add", add);
  py::class_<Log::Request>(module, "RequestRows")
      .def(py::init<Log&, int64_t>(), py::keep_alive<1, 2>())
      .def("record", [](const Log::Request& request, int64_t first, const Integers& tokens) {
        const auto rows = request.record(first, tokens.data(), tokens.size());
        return py::bytes(reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(float));
      });
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("cpu_readout", &cpu_readout, py::call_guard<py::gil_scoped_release>());
  module.def("cpu_instruction_sets", &cpu_instruction_sets);
  module.def("use_threads", [](uintptr_t start_team) {
    ulens::cpu::use_threads(reinterpret_cast<ulens::cpu::StartTeam>(start_team));
  });
  define_last_step_reader(module);
  define_llama_tap(module);
  define_row_log(module);
#ifdef ULENS_HAS_CUDA
  module.def("cuda_readout", &cuda_readout, py::call_guard<py::gil_scoped_release>());
  module.def("cuda_partials_per_row", &cuda_partials_per_row);
#endif
  module.attr("has_cuda") = py::hasattr(module, "cuda_readout");
#ifdef ULENS_X86_64
  module.attr("cpu_is_intel") = static_cast<bool>(__builtin_cpu_is("intel"));
#else
  module.attr("cpu_is_intel") = false;
#endif
}
