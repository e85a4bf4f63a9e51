// A rival's gains from lost heads, in an unfiltered vote.
//
// A lost head gains a rival 2 if it voted for the winner, 0 if it voted for that rival, and 1
// otherwise. The winner survives while the total gain is at most the slack: its votes minus the
// rival's strength. At most half of the heads are then lost.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "certify/simd/rule.h"
#include "certify/timeline.h"

namespace tempreg::TEMPREG_ISA {

/// Sums the gains within each *unit*: the heads that are lost together, a period's or a group's.
template <class T>
class Gains {
  using V = Vector<T>;

 public:
  /// The units are the `newest_count` periods.
  static Gains per_period(Timeline timeline, std::size_t newest_count) {
    const std::size_t group_count = timeline.group_count;
    return {newest_count,
            group_count,
            group_count,
            1,
            timeline.period_count - newest_count,
            timeline.lost_group_count};
  }
  static Gains per_period(Timeline timeline) { return per_period(timeline, timeline.period_count); }
  static Gains per_group(Timeline timeline) {
    return {timeline.group_count, timeline.period_count, 1, timeline.group_count, 0, 0};
  }

  std::size_t unit_count() const { return unit_count_; }
  std::size_t heads_per_unit() const { return heads_per_unit_; }

  void reset(std::span<const V> votes, Winner<T> winner) {
    votes_ = votes.data();
    winner_ = winner;
  }

  /// For each choice of lost groups, sets `sums[j]` to the gain of `rival` from the other heads of
  /// the first `j` units, and calls `visit` with the remaining slack, which may be negative. `sums`
  /// has shape (unit_count + 1,).
  template <class Visit>
  void for_each_group_choice(const Rival<T>& rival, V* sums, Visit visit) {
    const V slack = winner_.votes - rival.strength;
    const std::size_t choice_count = choices_.empty() ? 1 : choices_.size() / lost_group_count_;
    for (std::size_t choice = 0; choice < choice_count; ++choice) {
      visit(slack - (lost_group_count_ == 0 ? sum_all_gains(rival.label, sums)
                     : choices_.empty()     ? sum_worst_case_gains(rival.label, sums)
                                            : sum_choice_gains(rival.label, choice, sums)));
    }
  }

 private:
  Gains(std::size_t unit_count, std::size_t unit_size, std::size_t unit_stride,
        std::size_t head_stride, std::size_t older_period_count, std::size_t lost_count)
      : unit_count_(unit_count),
        heads_per_unit_(unit_size),
        unit_stride_(unit_stride),
        head_stride_(head_stride),
        older_period_count_(older_period_count),
        lost_group_count_(lost_count),
        choices_(list_group_choices(unit_size, lost_count)),
        all_sums_(choices_.empty() ? 0 : unit_count + 1) {}

  /// Returns the gain of `rival` from one head, minus 1. A true comparison is -1.
  static V compute_extra_gain(V vote, V winner, V rival) {
    return (vote == rival) - (vote == winner);
  }

  // Each of these three sets the sums, and returns the gain from the lost groups.

  V sum_all_gains(V rival, V* sums) const {
    const V winner = winner_.label, unit_size = splat<T>(heads_per_unit_);
    const V* unit_votes = votes_ + older_period_count_ * unit_stride_;
    V sum = sums[0] = V{};
    if (heads_per_unit_ == 1) {
#pragma GCC unroll 4
      for (std::size_t unit = 0, unit_count = unit_count_; unit < unit_count; ++unit)
        sums[unit + 1] = sum += unit_size + compute_extra_gain(unit_votes[unit], winner, rival);
      return V{};
    }
    const std::size_t stride = head_stride_, end = heads_per_unit_ * stride;
    for (std::size_t unit = 0; unit < unit_count_; ++unit, unit_votes += unit_stride_) {
      sum += unit_size;
      for (std::size_t head = 0; head < end; head += stride)
        sum += compute_extra_gain(unit_votes[head], winner, rival);
      *++sums = sum;
    }
    return V{};
  }

  V sum_choice_gains(V rival, std::size_t choice, V* sums) {
    if (choice == 0) sum_all_gains(rival, all_sums_.data());
    const std::span chosen_groups =
        std::span(choices_).subspan(choice * lost_group_count_, lost_group_count_);
    const V winner = winner_.label;
    const auto compute_period_gain = [&](std::size_t period) {
      V gain = splat<T>(lost_group_count_);
      for (const std::size_t group : chosen_groups)
        gain += compute_extra_gain(votes_[period * heads_per_unit_ + group], winner, rival);
      return gain;
    };
    V gain = sums[0] = V{};
    for (std::size_t unit = 0; unit < unit_count_; ++unit)
      sums[unit + 1] =
          all_sums_[unit + 1] - (gain += compute_period_gain(older_period_count_ + unit));
    for (std::size_t period = 0; period < older_period_count_; ++period)
      gain += compute_period_gain(period);
    return gain;
  }

  /// For too many choices to enumerate: lets the attacker choose groups separately in each period.
  /// That is sound, since it includes every real choice.
  V sum_worst_case_gains(V rival, V* sums) const {
    const V winner = winner_.label, lost_count = splat<T>(lost_group_count_);
    V gain{}, sum = sums[0] = V{};
    for (std::size_t period = 0; period < older_period_count_ + unit_count_; ++period) {
      V winner_votes{}, non_rival_votes = splat<T>(heads_per_unit_);
      for (const V vote : std::span(votes_ + period * heads_per_unit_, heads_per_unit_)) {
        winner_votes -= vote == winner;
        non_rival_votes += vote == rival;
      }
      const V worst_gain = min(winner_votes, lost_count) + min(non_rival_votes, lost_count);
      gain += worst_gain;
      if (period >= older_period_count_)
        *++sums = sum += winner_votes + non_rival_votes - worst_gain;
    }
    return gain;
  }

  std::size_t unit_count_, heads_per_unit_, unit_stride_, head_stride_;
  /// The periods before the first unit, and the groups that are lost in every period.
  std::size_t older_period_count_, lost_group_count_;
  std::vector<std::size_t> choices_;
  std::vector<V> all_sums_;
  const V* votes_ = nullptr;
  Winner<T> winner_{};
};

}  // namespace tempreg::TEMPREG_ISA
