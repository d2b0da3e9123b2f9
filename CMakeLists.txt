cmake_minimum_required(VERSION 3.24)
project(ulens_fast LANGUAGES CXX)

option(ULENS_CUDA "Build the CUDA kernel if there is a working nvcc" ON)
option(ULENS_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "ulens_fast needs GCC or Clang, not ${CMAKE_CXX_COMPILER_ID}.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# -fno-fast-math overrides the environment's flags: the kernels rely on NaN and infinity.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-fast-math;-ffp-contract=fast>")
if(ULENS_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_native NO_EXTRAS csrc/module.cpp csrc/cpu/readout.cpp)
find_file(DLPACK_HEADER dlpack.h HINTS ${DLPACK_FOLDERS} NO_DEFAULT_PATH REQUIRED)
target_compile_definitions(_native PRIVATE ULENS_DLPACK_HEADER="${DLPACK_HEADER}")

# One source, compiled once for each instruction set; readout.cpp chooses at run time.
function(add_cpu_kernel name)
  add_library(kernel_${name} OBJECT csrc/cpu/kernel.cpp)
  target_compile_definitions(kernel_${name} PRIVATE ULENS_KERNEL=kernel_${name})
  target_compile_options(kernel_${name} PRIVATE ${ARGN})
  target_link_libraries(_native PRIVATE kernel_${name})
endfunction()

add_cpu_kernel(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_cpu_kernel(avx2 ${avx2})
  # GCC 12 warns about the undefined operands in its own AVX-512 headers.
  add_cpu_kernel(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl
                 "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
  target_compile_definitions(_native PRIVATE ULENS_X86_64)
endif()

if(ULENS_CUDA AND NOT DEFINED ENV{CUDACXX})
  # CUDA_HOME goes before the path, and the path before the usual place.
  find_program(nvcc nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(nvcc)
    set(ENV{CUDACXX} "${nvcc}")
  endif()
endif()
if(ULENS_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(ULENS_CUDA AND CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
endif()
if(ULENS_CUDA AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.0)
  # The newest architecture is also kept as PTX, which the driver compiles for later GPUs.
  set(architectures 80-real 90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    set(architectures 80-real 90-real 100)
  endif()
  target_sources(_native PRIVATE csrc/cuda/readout.cu)
  target_compile_definitions(_native PRIVATE ULENS_HAS_CUDA)
  # The architectures compile side by side, in about the time of one.
  target_compile_options(_native PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0>")
  # With the runtime linked in, the module loads where there is no driver.
  set_target_properties(_native PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_STANDARD 17
                                           CUDA_RUNTIME_LIBRARY Static)
else()
  message(STATUS "Building without the CUDA kernel, which needs nvcc 12 or later. GPUs will use Triton.")
endif()
