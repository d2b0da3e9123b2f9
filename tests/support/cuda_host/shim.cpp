// Runs the real CUDA kernel source on the host. Each thread of a block is a fiber; blocks run in
// shuffled order, and so do a block's threads between barriers. Every load is checked for bounds
// and alignment. Memory ordering is the one thing that this cannot show.
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __shared__ static  // blocks run one at a time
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

// Every lane's value. Alternate barriers use alternate slots, so a fast lane cannot overwrite what
// a slow one reads.
template <class T>
std::array<T, 32> of_each_lane(T value) {
  Warp& warp = warps[threadIdx.x / 32];
  uint64_t* slots = warp.slots[warp.generation % 2];
  std::memcpy(&slots[threadIdx.x % 32], &value, sizeof value);
  __syncwarp();
  std::array<T, 32> values;
  for (int lane = 0; lane < 32; ++lane) std::memcpy(&values[lane], &slots[lane], sizeof value);
  return values;
}

template <class T>
T __shfl_sync(unsigned, T value, int from) {
  return of_each_lane(value)[from];
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int step) {
  return of_each_lane(value)[threadIdx.x % 32 ^ step];
}

int __shfl_up_sync(unsigned, int value, unsigned step) {
  const unsigned lane = threadIdx.x % 32;
  return of_each_lane(value)[lane >= step ? lane - step : lane];
}

int __reduce_min_sync(unsigned, int value) { return std::ranges::min(of_each_lane(value)); }
int __reduce_max_sync(unsigned, int value) { return std::ranges::max(of_each_lane(value)); }

int __reduce_add_sync(unsigned, int value) {
  const auto values = of_each_lane(value);
  return std::reduce(values.begin(), values.end());
}

unsigned __reduce_or_sync(unsigned, unsigned value) {
  const auto values = of_each_lane(value);
  return std::reduce(values.begin(), values.end(), 0u, std::bit_or{});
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

template <class T>
T __ldcg(const T* from) {
  return __ldg(from);
}

unsigned atomicInc(unsigned* counter, unsigned limit) {
  const unsigned old = *counter;
  *counter = old >= limit ? 0 : old + 1;
  return old;
}

unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>((uint64_t{high} << 32 | low) >> shift % 32);
}

float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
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
  return cuda::Tiling(*args).partials_per_row;
}

// Bytes that the last launch read in 16-byte loads.
extern "C" int64_t shim_wide_bytes() { return wide_bytes; }

extern "C" int shim_readout(const ReadoutArgs* args, unsigned* tickets, double* partials,
                            int multiprocessors, int tiles_per_ticket, unsigned seed) {
  const cuda::Launch launch(*args, multiprocessors, tiles_per_ticket);
  const auto allow = [](const void* data, int64_t bytes, int64_t width, int64_t stride,
                        int64_t rows) {
    if (data && rows)
      readable.push_back({static_cast<const char*>(data), width * bytes, stride * bytes, rows});
  };
  const auto allow_rows = [&](const Rows& rows, int64_t count) {
    allow(rows.data, rows.dtype == DType::kFloat32 ? 4 : 2, rows.width, rows.stride, count);
  };
  readable.clear();
  for (const Rows& rows : {args->logits, args->scores, args->temperatures}) {
    allow_rows(rows, args->batch);
  }
  allow(partials, 8, args->batch * launch.tiling.partials_per_row, 0, 1);
  for (const Indices& indices : {args->tokens, args->places}) {
    allow(indices.data, indices.bytes, 1, indices.stride, args->batch);
  }
  for (const Space& space : std::span(args->spaces, args->space_count)) {
    allow_rows(space.states, args->state_rows);
    allow(space.basis, 4, space.states.width * space.directions, 0, 1);
  }
  kernel = [&] { cuda::kernel_for (*args)(*args, launch.tiling, {tickets, partials}); };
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
