// A fact that a kernel can report to the host, which never waits for it.
#pragma once

#include <cstdint>

#include "cuda/support/runtime.h"

namespace tapconv::cuda {

/// The host may see a signal late or never, so it may only use one to skip work. It never sees one that was not raised.
///
/// Signals take turns at a ring of slots in pinned memory, and each writes a ticket of its own. None needs freeing, and
/// a kernel that outlives its signal does no harm.
class Signal {
 public:
  /// Makes a signal that is never seen.
  Signal() = default;
  /// A signal that is made during a graph's capture is never seen, because each replay may find other facts.
  explicit Signal(const Queue& queue);

  [[nodiscard]] bool is_raised() const { return slot_ != nullptr && *slot_ == ticket_; }

  __device__ void raise() const {
    if (slot_ != nullptr) *slot_ = ticket_;
  }

 private:
  volatile std::uint64_t* slot_ = nullptr;
  std::uint64_t ticket_ = 0;
};

}  // namespace tapconv::cuda
