// Launches the kernel.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "kernel.cuh"

namespace ulens::cuda {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) {
    cudaGetLastError();  // clears it, where it can be cleared
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
  }
}

}  // namespace

int64_t partials_per_row(const ReadoutArgs& args) { return Tiling(args).partials_per_row; }

int current_device() {
  int device;
  check(cudaGetDevice(&device));
  return device;
}

void readout(const ReadoutArgs& args, Scratch scratch, int device, void* stream,
             int tiles_per_ticket) {
  int multiprocessors;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  const Launch launch(args, multiprocessors, tiles_per_ticket);
  if (launch.blocks * (launch.threads / kWarp) > INT32_MAX) {
    throw std::length_error("The batch is too large for one launch; split it.");
  }
  if ((has_top_mean(args) || finds_first(args)) && args.logits.width > INT32_MAX) {
    throw std::length_error("The top logits need a vocabulary below 2^31.");
  }
  check(cudaSetDevice(device));  // a new thread may not have bound its context yet
  ReadoutArgs arguments = args;
  Tiling tiling = launch.tiling;
  void* parameters[] = {&arguments, &tiling, &scratch};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel_for(args)),
                         dim3(static_cast<unsigned>(launch.blocks)), dim3(launch.threads),
                         parameters, 0, static_cast<cudaStream_t>(stream)));
}

}  // namespace ulens::cuda
