// Counts the votes in every lane: label by label if the labels are few, and otherwise by sorting,
// at a cost that depends on neither the labels nor their number.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "certify/simd/rule.h"
#include "certify/simd/sort.h"

namespace tempreg::TEMPREG_ISA {

/// The winner of a lane in which every head abstained. Unlike `abstention`, it equals no vote.
inline constexpr Label no_winner_label = -3;

// When these loops are inlined next to calls, which clobber all vector registers, GCC spills their
// accumulators to memory. Hence `noinline`.
template <class T>
class Tally {
  using V = Vector<T>;
  static constexpr std::size_t labels_per_pass = 4;

 public:
  Tally(std::size_t head_count, LabelSet label_set)
      : is_open_(label_set.is_open),
        min_label_for_sorting_(
            std::min<std::size_t>(head_count, labels_per_pass * std::bit_width(head_count))),
        labels_(get_sort_capacity(head_count)),
        counts_(head_count + labels_per_pass) {}

  /// Counts the heads marked in `voters`, or all if it is empty. Ties go to the smaller label.
  [[gnu::noinline]] Winner<T> count_votes(std::span<const V> votes,
                                          std::span<const std::uint8_t> voters = {}) {
    V* const labels = labels_.data();
    V min_label = splat<T>(std::numeric_limits<T>::max()), max_label = splat<T>(abstention);
    std::size_t size = 0;
    for (std::size_t head = 0; head < votes.size(); ++head) {
      if (!voters.empty() && !voters[head]) continue;
      const V vote = labels[size++] = votes[head];
      min_label = min(min_label, vote);
      max_label = max(max_label, vote);
    }
    voter_count_ = entry_count_ = size;
    if (!any(min_label < max_label)) return count_unanimous(max_label);
    if (any(max_label >= splat<T>(min_label_for_sorting_))) return count_by_sorting();
    return count_by_label(max_label);
  }

  /// The number of heads in the last count.
  std::size_t voter_count() const { return voter_count_; }

  /// Makes the other labels of the last count the rivals of `winner`.
  void set_winner(V winner) {
    winner_ = popped_label_ = winner;
    // A label that wins ties has a strength of at least 1, whichever of its votes are lost.
    unvoted_tie_ = winner >= splat<T>(is_open_ ? 0 : 1) ? splat<T>(1) : V{};
  }

  /// Removes and returns the strongest remaining rival. After the last, returns the unvoted rival.
  [[gnu::noinline]] Rival<T> pop_rival() {
    V* const counts = counts_.data();
    const V* const labels = labels_.data();
    const V popped_label = popped_label_;
    // Of two labels with equal votes, the smaller is at least as strong.
    Winner<T> best = create_null_winner();
#pragma GCC unroll 4
    for (std::size_t index = 0, size = entry_count_; index < size; ++index) {
      const V label = labels[index];
      update_best(best, label, counts[index] &= label != popped_label);
    }
    const V strength = best.votes - (best.label < winner_);
    const V exceeds_unvoted = (best.votes > 0) & (strength > unvoted_tie_);
    popped_label_ = exceeds_unvoted ? best.label : splat<T>(unvoted);
    return {popped_label_, (popped_label_ < winner_) & unvoted_tie_,
            exceeds_unvoted ? strength : unvoted_tie_};
  }

 private:
  static Winner<T> create_null_winner() { return {splat<T>(no_winner_label), V{}}; }

  static void update_best(Winner<T>& best, V label, V count) {
    best = {count > best.votes ? label : best.label, max(best.votes, count)};
  }

  Winner<T> count_unanimous(V label) {
    Winner<T> best = create_null_winner();
    labels_[0] = label;
    update_best(best, label, counts_[0] = (label != abstention) & splat<T>(voter_count_));
    entry_count_ = 1;
    return best;
  }

  Winner<T> count_by_sorting() {
    V* const labels = labels_.data();
    V* const counts = counts_.data();
    sort_lanes<T>(labels, entry_count_);
    Winner<T> best = create_null_winner();
    V previous_label = splat<T>(abstention), run_length{};
#pragma GCC unroll 4
    for (std::size_t index = 0, size = entry_count_; index < size; ++index) {
      const V label = labels[index];
      // Abstentions come first, and add nothing.
      counts[index] = run_length = (run_length & (label == previous_label)) - (label > abstention);
      update_best(best, label, run_length);
      previous_label = label;
    }
    return best;
  }

  Winner<T> count_by_label(V max_label) {
    V* const labels = labels_.data();
    V* const counts = counts_.data();
    for (entry_count_ = 0; any(max_label >= splat<T>(entry_count_));
         entry_count_ += labels_per_pass) {
      const V first_label = splat<T>(entry_count_);
      V sums[labels_per_pass]{};
      for (const V vote : std::span(labels, voter_count_)) {
        for (std::size_t k = 0; k < labels_per_pass; ++k)
          sums[k] -= vote == first_label + splat<T>(k);
      }
      for (std::size_t k = 0; k < labels_per_pass; ++k) counts[entry_count_ + k] = sums[k];
    }
    Winner<T> best = create_null_winner();
    V label{};
    for (std::size_t index = 0, size = entry_count_; index < size; ++index, label += 1)
      update_best(best, labels[index] = label, counts[index]);
    return best;
  }

  bool is_open_;
  std::size_t min_label_for_sorting_, voter_count_ = 0, entry_count_ = 0;
  /// The first `entry_count_` labels are ascending. A repeated label's count is the maximum of its
  /// entries in `counts_`.
  std::vector<V> labels_, counts_;
  V winner_{}, popped_label_{}, unvoted_tie_{};
};

}  // namespace tempreg::TEMPREG_ISA
