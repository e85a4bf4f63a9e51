// The scores of a block of rows, one for each lane of a vector of votes.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "certify/simd/sort.h"
#include "shared/matrix.h"

namespace tempreg::TEMPREG_ISA {

/// A score is wider than a vote, so each head's scores fill several vectors, or *parts*. A row's
/// vote uses a lane within the bytes of its score, so that no shuffle is needed.
template <class Real, class T>
class ScoreBlock {
  using V = Vector<T>;
  using Reals = Vector<Real>;
  static constexpr std::size_t part_count = sizeof(Real) / sizeof(T);
  static constexpr Real infinity = std::numeric_limits<Real>::infinity();

 public:
  /// One for each row.
  using Scores = std::array<Real, lanes<T>>;
  /// The smallest score has rank 1. Minus infinity comes before it, and infinity after the largest.
  using Ranks = std::array<int, lanes<T>>;

  explicit ScoreBlock(const Matrix& source)
      : source_(source),
        scores_(source.column_count * part_count),
        capacity_(1 + get_sort_capacity(source.column_count)),
        sorted_(capacity_ * part_count, Reals{} - infinity),
        nan_masks_(source.column_count),
        votes_(source.column_count) {}

  /// Unused lanes repeat the last row.
  [[gnu::noinline]] void read_rows(RowRange rows) {
    const std::size_t head_count = source_.column_count;
    const std::ptrdiff_t stride = source_.column_stride;
    for (std::size_t part = 0; part < part_count; ++part) {
      const auto read_part = [&]<std::size_t... lane>(std::index_sequence<lane...>) {
        const std::size_t first_row = rows.begin + part * lanes<Real>;
        const std::byte* const row_data[] = {
            source_.get_address(std::min(first_row + lane, rows.end - 1), 0)...};
        Reals* destination = &scores_[part];
        for (std::ptrdiff_t head = 0; head < static_cast<std::ptrdiff_t>(head_count); ++head) {
          destination[head * part_count] = Reals{load<Real>(row_data[lane] + head * stride)...};
        }
      };
      read_part(std::make_index_sequence<lanes<Real>>{});
    }
    // Only NaN is not at most infinity.
    for (std::size_t head = 0; head < head_count; ++head)
      nan_masks_[head] = ~merge_masks(&scores_[head * part_count],
                                      [](Reals score, std::size_t) { return score <= infinity; });
  }

  /// Ranks the scores of the heads marked in `included`, or of all if it is empty. Returns the rank
  /// of the lower median, which is 0 where they all abstain.
  [[gnu::noinline]] Ranks sort_scores(std::span<const std::uint8_t> included = {}) {
    const Reals infinities = splat<Real>(infinity);
    const std::size_t head_count = source_.column_count;
    const auto is_included = [=](std::size_t head) { return included.empty() || included[head]; };
    for (std::size_t part = 0; part < part_count; ++part) {
      const Reals* const scores = &scores_[part];
      Reals* const sorted = &sorted_[part * capacity_ + 1];
      // The minimum turns NaN into infinity, which ranks after every score that counts.
      for (std::size_t head = 0; head < head_count; ++head)
        sorted[head] = is_included(head) ? min(scores[head * part_count], infinities) : infinities;
      sort_lanes<Real>(sorted, head_count);
    }
    V score_counts{};
    for (std::size_t head = 0; head < head_count; ++head) {
      if (is_included(head)) score_counts -= ~nan_masks_[head];
    }
    const auto counts_by_row = reorder_by_row(score_counts);
    Ranks median_ranks;
    for (std::size_t row = 0; row < lanes<T>; ++row)
      median_ranks[row] = (counts_by_row[row] + 1) >> 1;
    return median_ranks;
  }

  /// Returns each row's score at its rank plus `offset`.
  Scores get_scores(Ranks ranks, int offset = 0) const {
    const int max_rank = source_.column_count + 1;
    for (int& rank : ranks) rank = min(max(rank + offset, 0), max_rank);
    const auto* const sorted = reinterpret_cast<const std::byte*>(sorted_.data());
    Scores scores;
    for (std::size_t part = 0, row = 0; part < part_count; ++part) {
      for (std::size_t lane = 0; lane < lanes<Real>; ++lane, ++row)
        scores[row] = load<Real>(sorted + (part * capacity_ + ranks[row]) * sizeof(Reals) +
                                 lane * sizeof(Real));
    }
    return scores;
  }

  /// Returns each head's votes: 1 if its score exceeds the row's threshold, 0 if not, -1 for NaN.
  [[gnu::noinline]] std::span<const V> compute_votes(const Scores& thresholds) {
    const auto threshold_parts = load<std::array<Reals, part_count>>(&thresholds);
    const Reals* scores = scores_.data();
    const V* nan_masks = nan_masks_.data();
    for (V& vote : votes_) {
      const V is_above = merge_masks(
          scores, [&](Reals score, std::size_t part) { return score > threshold_parts[part]; });
      vote = *nan_masks++ - is_above;
      scores += part_count;
    }
    return votes_;
  }

  /// Puts the lanes of a vector of votes in the order of their rows.
  static std::array<T, lanes<T>> reorder_by_row(V values) {
    const V ordered = [&]<std::size_t... row>(std::index_sequence<row...>) {
      return __builtin_shufflevector(values, values,
                                     (row % lanes<Real> * part_count + row / lanes<Real>)...);
    }(std::make_index_sequence<lanes<T>>{});
    return load<std::array<T, lanes<T>>>(&ordered);
  }

 private:
  /// Joins the masks `predicate(score, part)` of one head's parts into one with a lane for each
  /// row.
  template <class Predicate>
  static V merge_masks(const Reals* scores, Predicate predicate) {
    constexpr V lane_parts = []<std::size_t... lane>(std::index_sequence<lane...>) {
      return V{static_cast<T>(lane % part_count)...};
    }(std::make_index_sequence<lanes<T>>{});
    V mask{};
#pragma GCC unroll 8
    for (std::size_t part = 0; part < part_count; ++part)
      mask |= (lane_parts == splat<T>(part)) & reinterpret_cast<V>(predicate(scores[part], part));
    return mask;
  }

  const Matrix& source_;
  std::vector<Reals> scores_;  ///< Shape (heads, part_count).
  std::size_t capacity_;
  std::vector<Reals> sorted_;  ///< Shape (part_count, capacity_).
  std::vector<V> nan_masks_, votes_;
};

}  // namespace tempreg::TEMPREG_ISA
