// ulens_fast._native. Python owns all the memory that it is given.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "entry.h"
#include "llama_tap.h"
#include "row_log.h"

namespace py = pybind11;

namespace {

ulens::Torch torch;

void use_torch(const py::type& tensor, uintptr_t start_team) {
  torch = ulens::Torch::of(tensor);
  ulens::cpu::use_threads(reinterpret_cast<ulens::cpu::StartTeam>(start_team));
}

std::optional<std::string> read_step(py::handle inputs, py::handle out, int threads,
                                     int instruction_set, int tiles_per_ticket) {
  try {
    ulens::read(torch, inputs, out, {threads, instruction_set, tiles_per_ticket});
    return std::nullopt;
  } catch (const ulens::Unfit& unfit) {
    return unfit.what();
  }
}

py::list cpu_instruction_sets() {
  py::list names;
  for (const auto& set : ulens::cpu::instruction_sets()) names.append(set.name);
  return names;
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
  using namespace py::literals;
  module.def("use_torch", &use_torch, "tensor"_a, "start_team"_a);
  module.def("read", &read_step, "inputs"_a, "out"_a, "threads"_a, "instruction_set"_a = -1,
             "tiles_per_ticket"_a = 0);
  module.def("cpu_instruction_sets", &cpu_instruction_sets);
  define_llama_tap(module);
  define_row_log(module);
#ifdef ULENS_HAS_CUDA
  module.attr("has_cuda") = true;
#else
  module.attr("has_cuda") = false;
#endif
}
