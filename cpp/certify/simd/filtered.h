// The radii of a filtered vote, in which only trusted heads count, from the steps in schedule.h.
//
// The winner's margin over a rival is its sure votes, minus the rival's possible votes, the tie
// term and the cost of the lost heads. The winner survives while the margin is not negative.
#pragma once

#include <algorithm>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "certify/filter.h"
#include "certify/schedule.h"
#include "certify/simd/rule.h"

namespace tempreg::TEMPREG_ISA {

/// The decrease of the winner's margin over one rival, for each event.
template <class T>
class EventCosts {
  using V = Vector<T>;

 public:
  explicit EventCosts(const TrustFilter& filter)
      : filter_(filter), event_costs_(event_type_count * filter.head_count() + 1) {}

  void reset(std::span<const V> votes, Winner<T> winner) {
    votes_ = votes;
    winner_ = winner;
  }

  void compute_costs(V rival, V tie) {
    const V zero{}, one = zero + 1, winner = winner_.label;
    const std::uint8_t* trusted = filter_.trusted.data();
    V* costs = event_costs_.data();
    V margin = winner_.votes - tie;
    for (const V vote : votes_) {
      const V rival_vote = vote == rival ? one : zero;
      if (*trusted++) {
        const V winner_vote = vote == winner ? one : zero;
        margin -= rival_vote;
        costs[became_uncertain] = winner_vote;
        costs[lost_while_certain] = winner_vote - rival_vote;
      } else {
        costs[became_uncertain] = rival_vote;
        costs[lost_while_certain] = zero;
      }
      costs[lost_while_uncertain] = -rival_vote;
      costs += event_type_count;
    }
    margin_ = margin;
  }

  V initial_margin() const { return margin_; }
  const V* event_costs() const { return event_costs_.data(); }

 private:
  const TrustFilter& filter_;
  std::span<const V> votes_;
  Winner<T> winner_{};
  V margin_{};
  std::vector<V> event_costs_;
};

/// The rule for any radius: the number of steps that are survived in every attack of a schedule.
template <class T>
class FilteredRule {
  using V = Vector<T>;

 public:
  FilteredRule(const TrustFilter& filter, const Schedule& schedule)
      : schedule_(schedule),
        costs_(filter),
        margins_(schedule.step_counts.front()),
        leads_(margins_) {}

  void reset(std::span<const V> votes, Winner<T> winner) {
    costs_.reset(votes, winner);
    has_leads_ = false;
    radius = splat<T>(votes.size());
  }

  void update_radius(const Rival<T>& rival) {
    replay_schedule(rival, margins_.data());
    V survived_steps{};
    for (std::size_t step = 0; step < schedule_.max_step_count; ++step)
      survived_steps -= margins_[step] >= 0;
    radius = min(radius, survived_steps);
  }

  V compute_safe_strength() {
    if (!std::exchange(has_leads_, true)) replay_schedule(create_null_rival<T>(), leads_.data());
    V lead = splat<T>(std::numeric_limits<T>::max());
    for (std::size_t step = 0; step < schedule_.max_step_count; ++step)
      lead = radius > splat<T>(step) ? leads_[step] : lead;
    return lead;
  }

  V radius{};

 private:
  /// Sets `min_margins[s]` to the smallest margin after `s + 1` steps of any attack. It is
  /// non-increasing in `s`. Not inlined, for the reason given at Tally.
  [[gnu::noinline]] void replay_schedule(const Rival<T>& rival, V* min_margins) {
    costs_.compute_costs(rival.label, rival.tie);
    const V initial_margin = costs_.initial_margin();
    const V* const event_costs = costs_.event_costs();
    for (std::size_t step = 0; step < margins_.size(); ++step)
      min_margins[step] = splat<T>(std::numeric_limits<T>::max());
    const Event* event = schedule_.events.data();
    for (const std::size_t step_count : schedule_.step_counts) {
      V margin = initial_margin;
      for (std::size_t step = 0; step < step_count; ++step) {
        do {
          margin -= event_costs[event->index];
        } while (!event++->ends_step);
        min_margins[step] = min(min_margins[step], margin);
      }
    }
    for (std::size_t step = 0; step < schedule_.max_step_count; ++step)
      min_margins[step] -= splat<T>((step + 1) * schedule_.step_cost);
  }

  const Schedule& schedule_;
  EventCosts<T> costs_;
  std::vector<V> margins_, leads_;
  bool has_leads_ = false;
};

}  // namespace tempreg::TEMPREG_ISA
