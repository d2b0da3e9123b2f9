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

// The device that this thread's launches go to.
int current_device();

// Queues one kernel on `stream`; it neither allocates nor waits. Throws if the launch fails.
// `device` must be the current one. With `tiles_per_ticket` 0, the size of the batch decides it.
void readout(const ReadoutArgs& args, Scratch scratch, int device, void* stream,
             int tiles_per_ticket);

}  // namespace ulens::cuda
