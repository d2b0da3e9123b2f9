// The one way from Python to the CPU and CUDA kernels. It checks all that they rely on.
#pragma once

#include "cpu/readout.h"
#include "cuda/readout.h"
#include "tensors.h"

namespace ulens {

// An attribute of an object. Its name is made into a Python string only once.
#define ULENS_FIELD(owner, name)                                     \
  pybind11::getattr(owner, [] {                                      \
    static PyObject* const made = PyUnicode_InternFromString(#name); \
    return pybind11::handle(made);                                   \
  }())

// Adds the spaces of `inputs` to `args`, and returns how many directions they have in all.
inline int64_t add_spaces(Tensors& tensors, pybind11::handle inputs, ReadoutArgs& args) {
  const pybind11::sequence states = ULENS_FIELD(inputs, states), bases = ULENS_FIELD(inputs, bases);
  args.space_count = bases.size();
  require(states.size() == bases.size(), "states", "have a tensor for each basis");
  require(args.space_count > 0 && args.space_count <= kMaxSpaces, "bases", "number from 1 to 8");
  args.state_rows = args.places.data ? 0 : args.batch;
  int64_t directions = 0;
  for (int64_t i = 0; i < args.space_count; ++i) {
    Space& space = args.spaces[i];
    const pybind11::object state = states[i], basis = bases[i];
    space.states = tensors.rows(state, "states", args.state_rows);
    space.basis =
        tensors.dense<float>(basis, "bases", kFloat32, space.states.width, space.directions);
    require(space.directions <= kMaxDirections, "bases", "have 32 columns at most");
    directions += space.directions;
  }
  return directions;
}

// From an `Inputs` and a `Readout`, which ulens_fast/ops/arguments.py describes.
inline ReadoutArgs checked_args(Tensors& tensors, pybind11::handle inputs, pybind11::handle out) {
  ReadoutArgs args{};
  int64_t one = 1;
  args.logits = tensors.rows(ULENS_FIELD(inputs, logits), "logits", args.batch);
  args.tokens = tensors.indices(ULENS_FIELD(inputs, tokens), "tokens", args.batch);
  args.places = tensors.indices(ULENS_FIELD(inputs, places), "places", args.batch);
  args.tail = ULENS_FIELD(inputs, tail).cast<int64_t>();
  args.only_tail = ULENS_FIELD(inputs, only_tail).cast<bool>();
  require(args.tail == 0 || args.tail == 2 || args.tail == 3, "tail", "be 0, 2 or 3");

  if (!args.only_tail) args.out_width = kAlignment + add_spaces(tensors, inputs, args) + args.tail;
  args.out =
      tensors.dense<float>(ULENS_FIELD(out, values), "out", kFloat32, args.batch, args.out_width);
  require(args.out_width > kAlignment + args.tail, "out", "hold whole rows");

  if (const auto firsts = ULENS_FIELD(inputs, first_choices); !firsts.is_none()) {
    args.first_choices = tensors.dense<int64_t>(firsts, "first_choices", kInt64, args.batch, one);
  }
  if (const auto stage = ULENS_FIELD(inputs, stage); !stage.is_none()) {
    args.bits = ULENS_FIELD(stage, bits).cast<int64_t>();
    args.scores = tensors.rows(ULENS_FIELD(stage, scores), "scores", args.batch);
    require(args.scores.width == args.logits.width, "scores", "be as wide as the logits");
    require(!args.only_tail || args.first_choices, "first_choices", "come with only_tail");
  }
  if (const auto given = ULENS_FIELD(inputs, temperatures); !given.is_none()) {
    args.temperatures = tensors.rows(given, "temperatures", args.batch);
  }
  require(args.tail || !(args.only_tail || args.scores.data), "tail", "have room for overrides");
  return args;
}

// How the work is done. None of it changes a row's bits, but for the instruction set.
struct Plan {
  int threads;           // on the CPU
  int instruction_set;   // an index of `instruction_sets`, or -1 to have one chosen
  int tiles_per_ticket;  // on a GPU, or 0 to have it chosen
};

// Fills `out`, or on a GPU queues the kernel that will. It throws Unfit before it writes anything.
inline void read(const Torch& torch, pybind11::handle inputs, pybind11::handle out, Plan plan) {
  Tensors tensors(torch);
  const ReadoutArgs args = checked_args(tensors, inputs, out);
  if (tensors.device().device_type == kDLCPU) {
    const cpu::Kernel& kernel = cpu::kernel_for(args.logits.width, plan.instruction_set);
    const pybind11::gil_scoped_release unlocked;
    return cpu::readout(args, kernel, plan.threads);
  }
#ifdef ULENS_HAS_CUDA
  if (tensors.device().device_type == kDLCUDA) {
    const int device = tensors.device().device_id;
    require(cuda::current_device() == device, "logits", "be on this thread's current GPU");
    cuda::Scratch scratch{};
    pybind11::tuple owners;  // of the scratch memory
    if (!args.only_tail) {
      int64_t one = 1, per_row = cuda::partials_per_row(args);
      owners = ULENS_FIELD(out, scratch)(per_row);
      const pybind11::object tickets = owners[0], partials = owners[1];
      scratch = {tensors.dense<unsigned>(tickets, "tickets", kInt32, args.batch, one),
                 tensors.dense<double>(partials, "partials", kFloat64, args.batch, per_row)};
    }
    void* const stream = tensors.stream();
    const pybind11::gil_scoped_release unlocked;
    return cuda::readout(args, scratch, device, stream, plan.tiles_per_ticket);
  }
#endif
  throw Unfit("logits", "be on a device that this build has a kernel for");
}

}  // namespace ulens
