// What the bindings use of PyTorch. All of it is found at run time, so one build serves every version.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "dlpack.h"

namespace tapconv::python {

namespace nb = nanobind;

/// The handles are never released, since they may be needed until the interpreter ends.
struct PyTorch {
  using ParallelBody = void (*)(std::int64_t begin, std::int64_t end, void* state);
  using ParallelFor = std::int32_t (*)(std::int64_t begin, std::int64_t end, std::int64_t grain, ParallelBody body,
                                       void* state);

  nb::handle module;
  nb::handle tensor_type, parameter_type;
  nb::handle new_empty, is_meta;  ///< The attributes' names.
  nb::handle get_num_threads;
  nb::handle get_raw_stream;  ///< From a GPU's index to its current `cudaStream_t`. None in CPU-only builds.
  nb::handle get_current_gpu, is_deterministic;
  /// From extents, strides and a dtype to a tensor on the current GPU, as in compiled graphs. May be None.
  nb::handle empty_on_gpu;
  /// The current GPU's caching allocator: from a size and a stream to an address, and back. Both may be None.
  nb::handle raw_allocate, raw_free;

  // The C interfaces, which are null before PyTorch 2.10.
  const dlpack::ExchangeApi* exchange = nullptr;
  ParallelFor parallel_for = nullptr;
};

const PyTorch& pytorch();

/// Fills in `pytorch()`, once, when the module is imported. Starts no CUDA.
void find_pytorch();

/// With false, ignores the C interfaces, so that tests reach the paths that older versions of PyTorch take.
void use_c_interfaces(bool enabled);

}  // namespace tapconv::python
