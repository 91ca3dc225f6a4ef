// The library's own threads, for callers that lend none.
#pragma once

#include <functional>

namespace tapconv::cpu {

/// Calls `job(worker)` once for each worker below `workers`, on up to that many threads including this one, and
/// returns when all are done. `job` must not throw. Safe from several threads at once, and in the child of a fork.
void run_on_pool(int workers, const std::function<void(int worker)>& job);

}  // namespace tapconv::cpu
