// Runs indexed tasks on threads that are joined before the call returns, so it is safe to `fork`
// between calls.
#pragma once

#include <cstddef>
#include <functional>

namespace tempreg {

/// Throws if the task is cancelled.
using Checkpoint = std::function<void()>;

struct ParallelOptions {
  /// The maximum number of threads, capped by the CPU affinity. 0 means one for each allowed core.
  std::size_t thread_count;
  /// Called periodically, on the calling thread only.
  Checkpoint poll;

  std::size_t get_usable_thread_count() const;
};

/// Runs `task(index, checkpoint)` for each index below `task_count`. One task starts no thread.
///
/// A long task calls `checkpoint` periodically. If several tasks throw, the exception of the lowest
/// index is rethrown, for any number of threads.
void parallel_for(std::size_t task_count, const ParallelOptions& options,
                  const std::function<void(std::size_t, const Checkpoint&)>& task);

}  // namespace tempreg
