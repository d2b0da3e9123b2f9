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

// The kernel of the set with that index, or for -1 the best for rows of this many logits.
const Kernel& kernel_for(int64_t vocabulary, int instruction_set);

// OpenMP's GOMP_parallel, which GCC's, LLVM's and Intel's runtimes all have. It calls `work(data)`
// on up to `threads` threads, the caller's among them, and waits for them all.
using StartTeam = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);

// Call it before any readout. Without it, a readout runs on the caller's thread alone.
void use_threads(StartTeam start);

// A row's result is the same bits in any batch and with any number of threads.
void readout(const ReadoutArgs& args, const Kernel& kernel, int threads);

}  // namespace ulens::cpu
