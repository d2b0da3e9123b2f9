// Runs the real CUDA kernel source on the host. Each thread of a block is a fiber; blocks run in
// shuffled order, and so do a block's threads between barriers. Every load is checked for bounds
// and alignment. Memory ordering is the one thing that this cannot show.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct Index {
  unsigned x;
};

namespace {

enum Fault : int { kNone, kOutOfBounds, kMisaligned, kDeadlock };

struct Fiber {
  ucontext_t context;
  bool done;
  char stack[32768];
};
struct Warp {
  int arrived;
  unsigned generation;
  uint64_t slots[2][32];
};
// `count` spans of `size` bytes, `stride` bytes apart.
struct Readable {
  const char* base;
  int64_t size, stride, count;
};

Index threadIdx, blockIdx, blockDim;
ucontext_t scheduler;
Fiber fibers[128];
Warp warps[4];
std::function<void()> kernel;
std::vector<Readable> readable;
int fault;
int64_t wide_bytes;
bool progressed;

void __syncwarp() {
  Warp& warp = warps[threadIdx.x / 32];
  const unsigned generation = warp.generation;
  progressed = true;
  if (++warp.arrived == 32) warp.arrived = 0, ++warp.generation;
  while (warp.generation == generation) swapcontext(&fibers[threadIdx.x].context, &scheduler);
}

// Alternate barriers use alternate slots, so a fast lane cannot overwrite what a slow one reads.
template <class T>
T __shfl_sync(unsigned, T value, int from) {
  Warp& warp = warps[threadIdx.x / 32];
  uint64_t* slots = warp.slots[warp.generation % 2];
  std::memcpy(&slots[threadIdx.x % 32], &value, sizeof value);
  __syncwarp();
  std::memcpy(&value, &slots[from], sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int step) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ step);
}

template <class T>
T __ldg(const T* from) {
  const char* byte = reinterpret_cast<const char*>(from);
  const bool inside = std::any_of(readable.begin(), readable.end(), [&](const Readable& r) {
    if (byte < r.base) return false;
    const int64_t span = r.stride ? std::min((byte - r.base) / r.stride, r.count - 1) : 0;
    return byte + sizeof(T) <= r.base + span * r.stride + r.size;
  });
  if (!inside) fault = kOutOfBounds;
  if (reinterpret_cast<uintptr_t>(from) % sizeof(T)) fault = kMisaligned;
  if (sizeof(T) == 16) wide_bytes += 16;
  return fault ? T{} : *from;
}

double __ldcg(const double* from) { return __ldg(from); }

unsigned atomicInc(unsigned* counter, unsigned limit) {
  const unsigned old = *counter;
  *counter = old >= limit ? 0 : old + 1;
  return old;
}

unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>((uint64_t{high} << 32 | low) >> shift % 32);
}

float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
unsigned short __ushort_as_half(unsigned short bits) { return bits; }

float __half2float(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? std::ldexp(fraction, -24)
                                     : std::ldexp(fraction + 1024, exponent - 25);
  return bits >> 15 ? -size : size;
}

double rsqrt(double x) { return 1 / std::sqrt(x); }

void run_thread() {
  kernel();
  fibers[threadIdx.x].done = progressed = true;
}

void run_block(std::mt19937& random) {
  std::vector<unsigned> running(blockDim.x);
  std::iota(running.begin(), running.end(), 0);
  std::memset(warps, 0, sizeof warps);
  for (unsigned thread : running) {
    Fiber& fiber = fibers[thread];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    fiber.context.uc_link = &scheduler;
    fiber.done = false;
    makecontext(&fiber.context, run_thread, 0);
  }
  while (!running.empty() && !fault) {
    std::shuffle(running.begin(), running.end(), random);
    progressed = false;
    for (unsigned thread : running) {
      threadIdx.x = thread;
      swapcontext(&scheduler, &fibers[thread].context);
    }
    std::erase_if(running, [](unsigned thread) { return fibers[thread].done; });
    if (!progressed) fault = kDeadlock;
  }
}

}  // namespace

#include "cuda/kernel.cuh"

using namespace ulens;

extern "C" int64_t shim_partials_per_row(const ReadoutArgs* args) {
  return cuda::Launch(*args, 1).tiling.partials_per_row;
}

// Bytes that the last launch read in 16-byte loads.
extern "C" int64_t shim_wide_bytes() { return wide_bytes; }

extern "C" int shim_readout(const ReadoutArgs* args, unsigned* tickets, double* partials,
                            int multiprocessors, unsigned seed) {
  const cuda::Launch launch(*args, multiprocessors);
  const auto spans_of = [&](const Rows& rows) -> Readable {
    const int bytes = rows.dtype == DType::kFloat32 ? 4 : 2;
    return {static_cast<const char*>(rows.data), rows.width * bytes, rows.stride * bytes,
            args->batch};
  };
  readable = {
      spans_of(args->logits),
      spans_of(args->hidden),
      {reinterpret_cast<const char*>(args->basis), args->hidden.width * args->directions * 4, 0, 1},
      {reinterpret_cast<char*>(partials), args->batch * launch.tiling.partials_per_row * 8, 0, 1},
  };
  kernel = [&] { cuda::kernel_for(args->logits.dtype)(*args, launch.tiling, {tickets, partials}); };
  fault = kNone, wide_bytes = 0, blockDim.x = launch.threads;

  std::mt19937 random(seed);
  std::vector<unsigned> blocks(launch.blocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), random);
  for (unsigned block : blocks) {
    blockIdx.x = block;
    run_block(random);
  }
  return fault;
}
