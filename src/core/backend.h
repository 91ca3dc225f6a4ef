// The device interface. A public function validates its arguments, and hands them to their device's back end as a job.
//
// A job is a struct of checked arguments, with the public function's name as `kName` and, if it returns something, a
// `Result` type. core/jobs.h has those that a device needs kernels for, and core/generic/ those with a shared
// algorithm. A back end sees only consistent shapes, dtypes and devices within the documented limits.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/dense_call.h"
#include "core/geometry.h"
#include "tapconv/context.h"
#include "tapconv/conv.h"
#include "tapconv/sites.h"
#include "tapconv/view.h"
#include "tapconv/voxelize.h"

namespace tapconv::detail {

/// The part of a map that every back end shares. Each derives its own layout from this.
struct MapData {
  Device device;
  std::int64_t input_rows = 0, output_rows = 0;
  Shape kernel;
  bool submanifold = false;
  bool reversible = true;
};

/// Checked sites.
struct SiteSet {
  View coords;
  Grid grid;
  /// If set, the device holds here how many rows are in use. The rest are padding, and their results are unspecified.
  const std::int32_t* used_rows = nullptr;
  /// If set, the back end may keep here what later maps of the same sites, on the same stream, can use again.
  std::shared_ptr<const void>* index = nullptr;
};

/// What one pass over the coordinates finds.
struct CoordsScan {
  std::int64_t batch_size = 0;                         ///< One more than the largest sample index among good rows.
  std::int64_t bad_row = -1;                           ///< The first row outside the grid, or -1.
  std::array<std::int64_t, 1 + kMaxDimensions> bad{};  ///< The coordinates of `bad_row`.
};

template <class Job>
struct JobTraits {
  using Result = void;
};
template <class Job>
requires requires { typename Job::Result; }
struct JobTraits<Job> {
  using Result = typename Job::Result;
};

template <class Job>
using ResultOf = typename JobTraits<Job>::Result;

template <class Job>
using Implementation = ResultOf<Job> (*)(const Context& context, Device device, const Job& job);

template <class... Jobs>
struct JobList {};

/// The table of the jobs that one kind of device implements, which may be any subset of them.
class Backend {
 public:
  /// `advice` ends the error for a job that is not in the table.
  explicit Backend(const char* advice = "") : advice_(advice) {}

  /// Adds implementations, and deduces the job of each from its last parameter.
  template <class... Jobs>
  void add(Implementation<Jobs>... implementations) {
    ((entries_.at(count_++) = {&Jobs::kName, reinterpret_cast<void (*)()>(implementations)}), ...);
  }

  [[nodiscard]] bool supports(std::string_view name) const;

  /// Throws `std::runtime_error` if the job is not in the table.
  template <class Job>
  [[nodiscard]] Implementation<Job> find(Device device) const {
    for (const Entry& entry : std::span(entries_.data(), count_)) {
      if (entry.name == &Job::kName) return reinterpret_cast<Implementation<Job>>(entry.implementation);
    }
    refuse_job(Job::kName, device);
  }

 private:
  struct Entry {
    const std::string_view* name;  ///< The address of a job's `kName`, which identifies the job's type.
    void (*implementation)();
  };

  [[noreturn]] void refuse_job(std::string_view name, Device device) const;

  // A fixed array has no destructor, so threads can still use a back end while the process exits.
  std::array<Entry, 64> entries_{};
  std::size_t count_ = 0;
  const char* advice_;
};

const Backend& cpu_backend();
/// Has no jobs in a CPU-only build. Starts no CUDA.
const Backend& cuda_backend();
/// Has every job, and computes nothing.
const Backend& meta_backend();
const Backend& backend_for(Device device);

template <class Job>
ResultOf<Job> run(const Context& context, Device device, const Job& job) {
  return backend_for(device).find<Job>(device)(context, device, job);
}

}  // namespace tapconv::detail
