// The readout on an NVIDIA GPU.
#pragma once

#include "../readout.h"

namespace ulens::cuda {

// Memory that belongs to one call at a time.
struct Scratch {
  unsigned* tickets;  // [batch]; zero before a call, and left zero by it
  double* partials;   // [batch, partials_per_row]; any contents
};

int64_t partials_per_row(const ReadoutArgs& args);

// Queues one kernel on `stream`; it neither allocates nor waits. Throws if the launch fails.
void readout(const ReadoutArgs& args, Scratch scratch, int device, int multiprocessors,
             void* stream);

}  // namespace ulens::cuda
