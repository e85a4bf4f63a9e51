#include "certify/certify.h"

#include <algorithm>
#include <optional>

namespace tempreg {
namespace {

// A small task takes 0.2 ms, so a call too short to amortise a thread is one task. Long calls use
// larger tasks, or threads would contend on page faults in the same huge page of output.
constexpr std::size_t votes_in_small_task = 1 << 19, votes_in_large_task = 1 << 24;
constexpr std::size_t tasks_per_thread = 8, max_lane_count = 64;

/// Runs `kernel(rows, checkpoint)` in parallel on all rows. `cost_per_row` is measured in votes.
template <class Kernel>
void for_each_row_range(std::size_t row_count, std::size_t cost_per_row,
                        const ParallelOptions& options, Kernel kernel) {
  std::size_t task_size = votes_in_small_task / cost_per_row;
  if (row_count > task_size) {
    const std::size_t balanced_size =
        row_count / (tasks_per_thread * options.get_usable_thread_count());
    task_size = std::clamp(balanced_size, task_size, votes_in_large_task / cost_per_row);
  }
  task_size = (task_size / max_lane_count + 1) * max_lane_count;
  parallel_for((row_count + task_size - 1) / task_size, options,
               [&](std::size_t task, const Checkpoint& checkpoint) {
                 kernel(RowRange{task * task_size, std::min(row_count, (task + 1) * task_size)},
                        checkpoint);
               });
}

/// Runs `kernel(schedules, rows, checkpoint)` on all rows. `schedules` is null if `filter` is.
template <class Kernel>
void run_with_schedules(const Matrix& matrix, const TrustFilter* filter, Timeline timeline,
                        const ParallelOptions& options, std::size_t cost_per_head, Kernel kernel) {
  std::size_t cost_per_row = matrix.column_count * cost_per_head;
  if (timeline.lost_group_count > 0)
    cost_per_row *= std::min(timeline.group_count, max_choice_count);
  std::optional<Schedules> schedules;
  if (filter) {
    cost_per_row *= 1 + matrix.column_count / 16;
    parallel_for(1, options, [&](std::size_t, const Checkpoint& checkpoint) {
      schedules.emplace(*filter, timeline.coverage, checkpoint);
    });
  }
  for_each_row_range(matrix.row_count, cost_per_row, options,
                     [&](RowRange rows, const Checkpoint& checkpoint) {
                       kernel(schedules ? &*schedules : nullptr, rows, checkpoint);
                     });
}

}  // namespace

void certify(const VoteBatch& batch, Timeline timeline, const Certificates& output,
             const ParallelOptions& options) {
  run_with_schedules(batch.votes, batch.filter, timeline, options, 1,
                     [&](const Schedules* schedules, RowRange rows, const Checkpoint& checkpoint) {
                       dispatch([&]<Isa isa>() {
                         certify_rows<isa>(batch, timeline, schedules, rows, output, checkpoint);
                       });
                     });
}

void bound_scores(const ScoreBatch& batch, Timeline timeline, TimeThreat threat,
                  const ScoreBounds& output, const ParallelOptions& options) {
  run_with_schedules(batch.scores, batch.filter, timeline, options, batch.scores.item_size,
                     [&](const Schedules* schedules, RowRange rows, const Checkpoint& checkpoint) {
                       dispatch([&]<Isa isa>() {
                         bound_row_scores<isa>(batch, timeline, threat, schedules, rows, output,
                                               checkpoint);
                       });
                     });
}

void mark_changeable(const VoteBatch& batch, std::span<const bool> lost, std::span<bool> output,
                     const ParallelOptions& options) {
  const HeadRoles roles(lost, batch.filter);
  for_each_row_range(
      batch.votes.row_count, batch.votes.column_count, options,
      [&](RowRange rows, const Checkpoint&) {
        dispatch([&]<Isa isa>() { mark_changeable_rows<isa>(batch, roles, rows, output); });
      });
}

}  // namespace tempreg
