// The readout on the CPU.
#pragma once

#include <vector>

#include "kernel.h"

namespace ulens::cpu {

struct InstructionSet {
  const char* name;
  const Kernel* kernel;
};

// Those that this processor can run, fastest first.
const std::vector<InstructionSet>& instruction_sets();

// A row's result is the same bits in any batch and with any number of threads.
void readout(const ReadoutArgs& args, const Kernel& kernel, int threads);

}  // namespace ulens::cpu
