#include "shared/parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <future>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sched.h>
#endif

namespace tempreg {
namespace {

using Clock = std::chrono::steady_clock;

// Polling acquires the GIL, which takes 5 ms when the interpreter is busy.
constexpr std::chrono::milliseconds poll_interval{100};

std::size_t count_allowed_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

/// Unwinds a cancelled task.
struct Cancelled {};

}  // namespace

std::size_t ParallelOptions::get_usable_thread_count() const {
  return thread_count == 0 ? count_allowed_cores() : std::min(thread_count, count_allowed_cores());
}

void parallel_for(std::size_t task_count, const ParallelOptions& options,
                  const std::function<void(std::size_t, const Checkpoint&)>& task) {
  std::atomic<std::size_t> next_index = 0;
  std::atomic<std::size_t> end_index = task_count;  // Tasks from this index on are cancelled.
  std::exception_ptr error;
  std::mutex error_mutex;
  const auto record_error = [&](std::size_t index) {
    const std::lock_guard lock(error_mutex);
    if (error && index >= end_index) return;
    error = std::current_exception();
    end_index = index;
  };

  auto next_poll = Clock::now() + poll_interval;
  const auto poll = [&] {
    if (end_index == 0 || Clock::now() < next_poll) return;
    next_poll = Clock::now() + poll_interval;
    try {
      options.poll();
    } catch (const std::exception&) {
      record_error(0);
    }
  };

  const auto run_tasks = [&](bool is_calling_thread) {
    std::size_t index;
    const Checkpoint checkpoint = [&] {
      if (is_calling_thread) poll();
      if (index >= end_index) throw Cancelled{};
    };
    while ((index = next_index++) < end_index) {
      try {
        checkpoint();
        task(index, checkpoint);
      } catch (const Cancelled&) {
      } catch (const std::exception&) {
        record_error(index);
      }
    }
  };

  std::vector<std::future<void>> workers;
  const std::size_t thread_count =
      task_count > 1 ? std::min(task_count, options.get_usable_thread_count()) : 1;
  try {
    while (workers.size() + 1 < thread_count) {
      workers.push_back(std::async(std::launch::async, run_tasks, false));
    }
  } catch (const std::system_error&) {
    // The system's thread limit was reached. The started threads run all tasks.
  }
  run_tasks(true);
  for (const auto& worker : workers) {
    while (worker.wait_for(poll_interval) == std::future_status::timeout) poll();
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace tempreg
