// Runs work of which no piece needs another, such as a layer's gradients. With PDL, each piece starts on whatever
// multiprocessors the one before it has left.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "cuda/support/runtime.h"

namespace tapconv::cuda {

class SideBySide {
 public:
  /// Its argument is as in `Launch`. A kernel that cannot skip its wait may ignore it.
  using Launcher = std::function<void(bool pdl_skip_wait)>;

  /// `start` may read only what is queued before `run`. `finish` may also read what `start` wrote.
  void add(Launcher start, Launcher finish = {}) {
    starts_.push_back(std::move(start));
    if (finish) finishes_.push_back(std::move(finish));
  }

  void run(const Queue& queue) const {
    for (const auto* launchers : {&starts_, &finishes_}) {
      if (launchers->size() > 1) queue.pdl_fence();
      bool pdl_skip_wait = false;
      for (const Launcher& launcher : *launchers) launcher(std::exchange(pdl_skip_wait, true));
    }
  }

 private:
  std::vector<Launcher> starts_, finishes_;
};

}  // namespace tapconv::cuda
