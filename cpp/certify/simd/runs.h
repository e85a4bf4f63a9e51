// The rule for the `periods` and `sources` radii of an unfiltered vote.
#pragma once

#include <array>
#include <bit>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "certify/simd/gains.h"
#include "certify/simd/sort.h"

namespace tempreg::TEMPREG_ISA {

/// The maximum number of lost runs of `coverage` units that the winner survives. Runs of one unit
/// are selected in order of decreasing gain.
///
/// Longer runs use a Lagrangian relaxation. The best gain from k runs is concave in k, because the
/// constraints form an interval matrix. With a multiplier `price` for each run, let profit(price)
/// be the maximum of gain minus cost over any number of runs. Then k runs gain at most
/// profit(price) + price * k, with equality when `price` is the marginal gain of the next run. A
/// binary search finds that price for the first run that exceeds the slack.
template <class T>
class RunRule {
  using V = Vector<T>;

 public:
  RunRule(Gains<T> gains, std::size_t coverage)
      : gains_(std::move(gains)),
        unit_count_(gains_.unit_count()),
        coverage_(coverage),
        heads_per_run_(coverage * gains_.heads_per_unit()),
        run_gains_(heads_per_run_ > 1 ? 1 + get_sort_capacity(unit_count_) : 0),
        profits_(coverage > 1 ? 2 * (unit_count_ + 1 + coverage) : 0) {}

  void reset(std::span<const V> votes, Winner<T> winner) {
    gains_.reset(votes, winner);
    winner_votes_ = winner.votes;
    radius = splat<T>(unit_count_);
  }

  void update_radius(const Rival<T>& rival) {
    if (heads_per_run_ == 1) {
      // The winner's heads alone can exhaust the slack, so only the strongest rival matters.
      radius = min(radius, (winner_votes_ - rival.strength) >> 1);
      return;
    }
    gains_.for_each_group_choice(rival, run_gains_.data(), [&](V slack) {
      compute_run_gains();
      radius = min(radius, coverage_ == 1 ? count_largest_runs(slack) : count_runs_by_price(slack));
    });
  }

  V compute_safe_strength() {
    V min_lead = winner_votes_;
    if (heads_per_run_ == 1) return min_lead;
    gains_.for_each_group_choice(create_null_rival<T>(), run_gains_.data(), [&](V lead) {
      compute_run_gains();
      min_lead =
          min(min_lead, coverage_ == 1 ? lead - sum_largest_runs() : bound_lead_by_price(lead));
    });
    return min_lead;
  }

  V radius{};

 private:
  /// Converts the prefix sums to the gain of the run that ends at each unit, clipped at the oldest.
  /// Runs of one unit cannot overlap, and are sorted.
  void compute_run_gains() {
    V* const gains = run_gains_.data();
    for (std::size_t j = unit_count_, coverage = coverage_; j > coverage; --j)
      gains[j] -= gains[j - coverage];
    if (coverage_ == 1) sort_lanes<T>(gains + 1, unit_count_);
  }

  V count_largest_runs(V slack) const {
    V run_count{};
    for (std::size_t j = unit_count_; j > unit_count_ / 2; --j)
      run_count -= (slack -= run_gains_[j]) >= 0;
    return run_count;
  }

  V sum_largest_runs() const {
    V sum{}, remaining_count = radius;
    for (std::size_t j = unit_count_; j > unit_count_ / 2; --j, remaining_count -= 1)
      sum += (remaining_count > 0) & run_gains_[j];
    return sum;
  }

  V count_runs_by_price(V slack) {
    const V price = find_critical_price(max(slack, V{}));
    const V run_count = divide_lanes(max(slack - compute_profits<1>({price})[0], V{}), price);
    price_ = run_count <= radius ? price : price_;
    return run_count;
  }

  /// Returns a lower bound on the remaining `lead` after `radius` runs.
  V bound_lead_by_price(V lead) {
    return max(lead - price_ * radius - compute_profits<1>({price_})[0],
               lead - splat<T>(2 * heads_per_run_) * radius);
  }

  /// Returns the lowest price at which the profitable runs gain at most `slack`.
  V find_critical_price(V slack) {
    V infeasible_price{};
    for (std::size_t step = std::bit_floor(2 * heads_per_run_ - 1); step > 0; step /= 2) {
      const V price = infeasible_price + splat<T>(step);
      const auto [profit, next_profit] = compute_profits<2>({price, price + 1});
      const V selected_count = profit - next_profit;
      infeasible_price = profit + price * selected_count > slack ? price : infeasible_price;
    }
    return infeasible_price + 1;
  }

  /// Returns the profit at each of `prices`. Overlap never increases it, because the older run can
  /// be shifted back until it is clipped.
  template <std::size_t price_count>
  std::array<V, price_count> compute_profits(std::array<V, price_count> prices) {
    const V* const gains = run_gains_.data();
    const std::size_t coverage = coverage_;
    V* const previous_profits = profits_.data();  // Its first `coverage` steps stay 0.
    std::array<V, price_count> best_profits{};
    for (std::size_t j = 0, unit_count = unit_count_; j < unit_count; ++j) {
      for (std::size_t k = 0; k < price_count; ++k) {
        best_profits[k] =
            max(best_profits[k], previous_profits[2 * j + k] + (gains[j + 1] - prices[k]));
        previous_profits[2 * (j + coverage) + k] = best_profits[k];
      }
    }
    return best_profits;
  }

  /// SIMD has no integer division. Float division is exact for operands this small.
  static V divide_lanes(V dividends, V divisors) {
    const auto numerators = load<std::array<T, lanes<T>>>(&dividends),
               denominators = load<std::array<T, lanes<T>>>(&divisors);
    std::array<T, lanes<T>> quotients;
    for (std::size_t lane = 0; lane < lanes<T>; ++lane) {
      quotients[lane] = static_cast<T>(static_cast<float>(numerators[lane]) /
                                       static_cast<float>(denominators[lane]));
    }
    return load<V>(&quotients);
  }

  Gains<T> gains_;
  std::size_t unit_count_, coverage_, heads_per_run_;
  V winner_votes_{};
  V price_{};  ///< The critical price for the rival that allowed the fewest runs.
  std::vector<V> run_gains_, profits_;
};

}  // namespace tempreg::TEMPREG_ISA
