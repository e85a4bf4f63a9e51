// The median exceeds a threshold exactly when the votes `score > threshold` elect label 1. So a
// bound is the threshold at which that vote's certificate starts or stops holding. A binary search
// among the row's scores finds it, with the rules that compute the radii.
#include "certify/certify.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "certify/simd/filtered.h"
#include "certify/simd/runs.h"
#include "certify/simd/score_block.h"
#include "certify/simd/windows.h"

namespace tempreg::TEMPREG_ISA {
namespace {

/// Checks votes for two declared labels against one threat.
template <class T>
class ThreatChecker {
  using V = Vector<T>;

 public:
  ThreatChecker(const TrustFilter* filter, const Schedules* schedules, Timeline timeline,
                TimeThreat threat)
      : filter_(filter),
        period_count_(threat.suffix + threat.window + threat.runs),
        group_count_(timeline.lost_group_count) {
    if (group_count_ > 0) sources_.emplace(Gains<T>::per_group(timeline), 1);
    if (filter) {
      filtered_.emplace(*filter, threat.suffix   ? schedules->suffix
                                 : threat.window ? schedules->windows
                                                 : schedules->runs);
    } else if (threat.suffix) {
      suffix_.emplace(timeline);
    } else if (threat.window) {
      windows_.emplace(timeline);
    } else if (threat.runs) {
      runs_.emplace(Gains<T>::per_period(timeline), timeline.coverage);
    }
  }

  /// Returns a mask of the lanes in which `label`, 0 or 1, wins and is certified.
  [[gnu::noinline]] V mask_certified(std::span<const V> votes, Label label) {
    // Ties go to 0.
    Winner<T> winner{splat<T>(label), V{}};
    Rival<T> rival{splat<T>(1 - label), splat<T>(label), splat<T>(label)};
    for (std::size_t head = 0; head < votes.size(); ++head) {
      if (filter_ && !filter_->trusted[head]) continue;
      winner.votes -= votes[head] == winner.label;
      rival.strength -= votes[head] == rival.label;
    }
    const auto mask_sufficient = [&](auto& rule, std::size_t radius) -> V {
      if (!rule) return splat<T>(-1);
      rule->reset(votes, winner);
      rule->update_radius(rival);
      return rule->radius >= splat<T>(radius);
    };
    return mask_sufficient(filtered_, period_count_) & mask_sufficient(suffix_, period_count_) &
           mask_sufficient(windows_, period_count_) & mask_sufficient(runs_, period_count_) &
           mask_sufficient(sources_, group_count_);
  }

 private:
  const TrustFilter* filter_;
  std::size_t period_count_, group_count_;
  std::optional<FilteredRule<T>> filtered_;
  std::optional<SuffixRule<T>> suffix_;
  std::optional<WindowRule<T>> windows_;
  std::optional<RunRule<T>> runs_, sources_;
};

/// Returns the maximum number of heads that are lost under `threat`.
int count_max_lost_heads(Timeline timeline, TimeThreat threat) {
  const std::size_t period_count = std::min(
      timeline.period_count, threat.suffix + threat.window + threat.runs * timeline.coverage);
  return period_count * timeline.group_count +
         (timeline.period_count - period_count) * timeline.lost_group_count;
}

/// Returns, for each row, the first rank in [`first_ranks`, `first_ranks + rank_count`] whose votes
/// satisfy `predicate`. It must be monotonic in the rank, and is assumed true at the last.
template <class Block, class Predicate>
typename Block::Ranks search_first_rank(Block& block, typename Block::Ranks first_ranks,
                                        int rank_count, Predicate predicate) {
  for (int step = std::bit_floor<unsigned>(rank_count); step > 0; step /= 2) {
    const auto mask = Block::reorder_by_row(
        predicate(block.compute_votes(block.get_scores(first_ranks, step - 1))));
    for (std::size_t row = 0; row < first_ranks.size(); ++row)
      first_ranks[row] += mask[row] ? 0 : step;
  }
  return first_ranks;
}

template <class Real, class T>
void bound_blocks(const ScoreBatch& batch, Timeline timeline, TimeThreat threat,
                  const Schedules* schedules, RowRange rows, const ScoreBounds& output,
                  const Checkpoint& checkpoint) {
  using Block = ScoreBlock<Real, T>;
  const int head_count = batch.scores.column_count,
            max_lost_count = count_max_lost_heads(timeline, threat);
  Block block(batch.scores);
  ThreatChecker<T> checker(batch.filter, schedules, timeline, threat);
  const auto mask_certified = [&](std::span<const Vector<T>> votes, Label label) {
    if (votes.size() >= min_heads_for_checkpoint) checkpoint();
    return checker.mask_certified(votes, label);
  };

  for (; rows.begin < rows.end; rows.begin += lanes<T>) {
    const RowRange block_rows{rows.begin, std::min(rows.end, rows.begin + lanes<T>)};
    const auto write_scores = [&](const typename Block::Scores& scores,
                                  std::span<double> destination) {
      std::copy_n(scores.begin(), block_rows.end - block_rows.begin,
                  destination.begin() + block_rows.begin);
    };
    block.read_rows(block_rows);
    const auto median_ranks =
        batch.filter ? block.sort_scores(batch.filter->trusted) : block.sort_scores();
    auto median = block.get_scores(median_ranks);
    for (std::size_t row = 0; row < lanes<T>; ++row) {
      median[row] = median_ranks[row] == 0 ? std::numeric_limits<Real>::quiet_NaN() : median[row];
    }
    write_scores(median, output.score);
    if (max_lost_count == 0) {
      write_scores(median, output.low);
      write_scores(median, output.high);
      continue;
    }

    // A lost head moves the median by at most one rank, unless it can change the trust set.
    auto low_ranks = median_ranks, high_ranks = median_ranks;
    int rank_count = max_lost_count;
    if (batch.filter) {
      block.sort_scores();
      low_ranks = high_ranks = {};
      rank_count = head_count + 1;
    } else {
      for (int& rank : low_ranks) rank -= max_lost_count;
    }
    low_ranks = search_first_rank(block, low_ranks, rank_count,
                                  [&](auto votes) { return ~mask_certified(votes, 1); });
    high_ranks = search_first_rank(block, high_ranks, rank_count,
                                   [&](auto votes) { return mask_certified(votes, 0); });
    write_scores(block.get_scores(low_ranks), output.low);
    write_scores(block.get_scores(high_ranks), output.high);
  }
}

}  // namespace
}  // namespace tempreg::TEMPREG_ISA

namespace tempreg {

using namespace TEMPREG_ISA;

template <>
void bound_row_scores<isa>(const ScoreBatch& batch, Timeline timeline, TimeThreat threat,
                           const Schedules* schedules, RowRange rows, const ScoreBounds& output,
                           const Checkpoint& checkpoint) {
  const auto run_with_lane_type = [&]<class T>(T) {
    const auto kernel =
        batch.scores.item_size == sizeof(float) ? bound_blocks<float, T> : bound_blocks<double, T>;
    kernel(batch, timeline, threat, schedules, rows, output, checkpoint);
  };
  const std::size_t head_count = batch.scores.column_count;
  if (head_count <= max_head_count<std::int8_t>) return run_with_lane_type(std::int8_t{});
  if (head_count <= max_head_count<std::int16_t>) return run_with_lane_type(std::int16_t{});
  run_with_lane_type(std::int32_t{});
}

}  // namespace tempreg
