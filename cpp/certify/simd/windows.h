// The rules for the `earliness` and `duration` radii of an unfiltered vote, in consecutive periods
// whose heads are lost.
//
// Later rivals change a radius little, so the lead is computed once and stored as lead plus radius:
// a loss that is one period shorter leaves a lead that is at least 1 larger.
#pragma once

#include <algorithm>
#include <bit>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "certify/simd/gains.h"

namespace tempreg::TEMPREG_ISA {

/// The length of the longest lost suffix that the winner survives.
template <class T>
class SuffixRule {
  using V = Vector<T>;

 public:
  explicit SuffixRule(Timeline timeline)
      : gains_(Gains<T>::per_period(timeline, timeline.period_count / 2)),
        sums_(gains_.unit_count() + 1) {}

  void reset(std::span<const V> votes, Winner<T> winner) {
    gains_.reset(votes, winner);
    has_lead_ = false;
    radius = splat<T>(gains_.unit_count());
  }

  [[gnu::noinline]] void update_radius(const Rival<T>& rival) {
    gains_.for_each_group_choice(rival, sums_.data(), [&](V slack) {
      const V total_gain = sums_.back();
      V length{};
      for (const V sum : std::span(sums_).first(gains_.unit_count()))
        length -= total_gain - sum <= slack;
      radius = min(radius, length);
    });
  }

  V compute_safe_strength() {
    if (!std::exchange(has_lead_, true)) compute_lead();
    return lead_plus_radius_ - radius;
  }

  V radius{};

 private:
  [[gnu::noinline]] void compute_lead() {
    lead_plus_radius_ = splat<T>(std::numeric_limits<T>::max());
    gains_.for_each_group_choice(create_null_rival<T>(), sums_.data(), [&](V lead) {
      V prefix_gain{}, prefix_length = splat<T>(gains_.unit_count()) - radius;
      for (const V sum : sums_)
        prefix_gain |= sum & (std::exchange(prefix_length, prefix_length - 1) == 0);
      lead_plus_radius_ = min(lead_plus_radius_, lead - (sums_.back() - prefix_gain) + radius);
    });
  }

  Gains<T> gains_;
  std::vector<V> sums_;
  bool has_lead_ = false;
  V lead_plus_radius_{};
};

/// The maximum length at which the winner survives every lost window, in O(periods log periods) for
/// each rival.
///
/// The length differs between lanes, but lanes cannot load from different offsets. So
/// `shifted_sums[j]` holds `sums[j - length]`, and is shifted by a power of two in the lanes where
/// the length grows.
template <class T>
class WindowRule {
  using V = Vector<T>;

 public:
  explicit WindowRule(Timeline timeline)
      : gains_(Gains<T>::per_period(timeline)),
        period_count_(timeline.period_count),
        max_step_(std::bit_floor(std::max<std::size_t>(period_count_ / 2, 1))),
        padded_sums_(period_count_ + 1 + 4 * max_step_),
        padded_shifted_sums_(period_count_ + 1 + 3 * max_step_) {}

  void reset(std::span<const V> votes, Winner<T> winner) {
    gains_.reset(votes, winner);
    has_lead_ = false;
    radius = splat<T>(period_count_);
  }

  [[gnu::noinline]] void update_radius(const Rival<T>& rival) {
    gains_.for_each_group_choice(rival, sums(),
                                 [&](V slack) { radius = min(radius, search_max_length(slack)); });
  }

  V compute_safe_strength() {
    if (!std::exchange(has_lead_, true)) compute_lead();
    return lead_plus_radius_ - radius;
  }

  V radius{};

 private:
  // The padding stays 0. So a window that starts too early is clipped, and one that ends too late
  // gains nothing.
  V* sums() { return padded_sums_.data() + 3 * max_step_; }
  V* shifted_sums() { return padded_shifted_sums_.data() + 3 * max_step_; }

  /// A binary search on the length.
  V search_max_length(V slack) {
    const std::ptrdiff_t period_count = period_count_, first_step = max_step_;
    const V* const sums = this->sums();
    V* const shifted_sums = this->shifted_sums();
    V length{}, gain{};
#pragma GCC unroll 4
    for (std::ptrdiff_t j = first_step; j <= period_count; ++j)
      gain = max(gain, sums[j] - sums[j - first_step]);
    const V* source_sums = sums;
    for (std::ptrdiff_t step = first_step;; step /= 2) {
      const V is_too_long = gain > slack;
      length += ~is_too_long & splat<T>(step);
      if (step == 1) return length;
      gain = V{};
#pragma GCC unroll 4
      for (std::ptrdiff_t j = period_count - 1; j >= 0; --j) {
        const V unshifted = source_sums[j], shifted = source_sums[j - step];
        gain =
            max(gain, sums[j + step / 2] - (shifted_sums[j] = is_too_long ? unshifted : shifted));
      }
      source_sums = shifted_sums;
    }
  }

  /// Returns the maximum gain from a window of `radius` periods. As the length is known, each pass
  /// shifts by two of its bits.
  V compute_max_gain() {
    const std::ptrdiff_t period_count = period_count_, max_step = max_step_;
    const V* const sums = this->sums();
    V* const shifted_sums = this->shifted_sums();
    const V* source_sums = sums;
    for (std::ptrdiff_t step = 1;; step *= 4) {
      const V is_low_bit_clear = (radius & splat<T>(step)) == 0,
              is_high_bit_clear = (radius & splat<T>(2 * step)) == 0;
      const auto load_shifted = [=](std::ptrdiff_t j) {
        const V shift0 = source_sums[j], shift1 = source_sums[j - step],
                shift2 = source_sums[j - 2 * step], shift3 = source_sums[j - 3 * step];
        return is_high_bit_clear ? (is_low_bit_clear ? shift0 : shift1)
                                 : (is_low_bit_clear ? shift2 : shift3);
      };
      if (2 * step >= max_step) {
        V gain{};
        for (std::ptrdiff_t j = period_count; j > 0; --j)
          gain = max(gain, sums[j] - load_shifted(j));
        return gain;
      }
      for (std::ptrdiff_t j = period_count; j > 0; --j) shifted_sums[j] = load_shifted(j);
      source_sums = shifted_sums;
    }
  }

  [[gnu::noinline]] void compute_lead() {
    lead_plus_radius_ = splat<T>(std::numeric_limits<T>::max());
    gains_.for_each_group_choice(create_null_rival<T>(), sums(), [&](V lead) {
      lead_plus_radius_ = min(lead_plus_radius_, lead - compute_max_gain() + radius);
    });
  }

  Gains<T> gains_;
  std::size_t period_count_, max_step_;
  std::vector<V> padded_sums_, padded_shifted_sums_;
  bool has_lead_ = false;
  V lead_plus_radius_{};
};

}  // namespace tempreg::TEMPREG_ISA
