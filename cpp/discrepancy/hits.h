// Counts the rows that each candidate classifier of a pair of sources labels correctly.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "shared/dispatch.h"

namespace tempreg {

/// The argmax of local minus other, of other minus local, of local, and of other.
inline constexpr std::size_t candidate_count = 4;

/// `values` has shape (rows, columns), and `labels` has the label of each column.
struct LabelScores {
  std::span<const float> values;
  std::span<const std::int32_t> labels;
};

/// Rows scored by the scorer of their source (`local`) and by the scorers of other sources.
struct ScoredRows {
  LabelScores local;
  /// The other scorers, concatenated. Scorer `i` has `label_counts[i]` columns, with ascending
  /// labels.
  LabelScores others;
  std::span<const std::int32_t> label_counts;  ///< Shape (others,).
  std::span<const std::int32_t> truth;         ///< Shape (rows,).
  std::span<const std::int32_t> strata;        ///< Shape (rows,).
  std::size_t stratum_count;
};

/// Adds 1 to `hits`, of shape (others, candidate_count, stratum_count), for each row that a
/// candidate labels correctly. In a difference, a label that one scorer lacks scores 0 there, and
/// one that both lack cannot win. Ties go to the smaller label, and NaN never wins. Linear in the
/// number of scores. Throws `std::invalid_argument` on a shape mismatch.
void count_hits(const ScoredRows& rows, std::span<std::int32_t> hits);

template <Isa>
void count_hits_unchecked(const ScoredRows& rows, std::span<std::int32_t> hits);

}  // namespace tempreg
