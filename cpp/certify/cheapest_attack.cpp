#include "certify/cheapest_attack.h"

#include <bit>
#include <cstdint>
#include <vector>

namespace tempreg {
namespace {

/// The winner is certified while its lead (its sure votes minus the lost heads) is at least every
/// rival's strength (its possible votes, plus 1 if it wins ties).
class Margins {
 public:
  Margins(std::span<const Label> votes, Label winner, LabelSet label_set, const TrustFilter* filter)
      : votes_(votes),
        winner_(winner),
        filter_(filter),
        unvoted_strength_(label_set.is_open || winner > 0),
        rivals_(std::bit_ceil(2 * votes.size())),
        heads_(votes.size()),
        stronger_rival_counts_(votes.size() + 1) {
    for (std::size_t head = 0; head < votes.size(); ++head) {
      if (votes[head] != winner && votes[head] != abstention)
        heads_[head].rival = find_rival(votes[head]);
      add_contribution(head, +1);
    }
  }

  bool is_certified() const {
    return lead_ >= unvoted_strength_ && stronger_rival_counts_[lead_] == 0;
  }
  void lose_head(std::size_t head) { set_lost(head, +1); }
  void restore_head(std::size_t head) { set_lost(head, -1); }

  Label find_strongest_rival() const {
    Rival best{unvoted, 0};
    for (const Rival& rival : rivals_) {
      if (rival.strength > best.strength ||
          (rival.strength == best.strength && rival.label < best.label)) {
        best = rival;
      }
    }
    return best.strength >= unvoted_strength_ ? best.label : unvoted;
  }

 private:
  struct Rival {
    Label label = unvoted;
    int strength = 0;
  };
  struct Head {
    Rival* rival = nullptr;
    std::uint32_t influence_count = 0;
    bool is_lost = false;
  };

  /// Finds or inserts `label` in a hash table, so that the cost does not depend on its value.
  Rival* find_rival(Label label) {
    const std::size_t mask = rivals_.size() - 1;
    std::size_t slot = (static_cast<std::uint64_t>(label) * 0x9E3779B97F4A7C15) >> 40 & mask;
    while (rivals_[slot].label != label && rivals_[slot].label != unvoted) slot = (slot + 1) & mask;
    Rival& rival = rivals_[slot];
    if (rival.label == unvoted) {
      rival.label = label;
      if (label < winner_) add_strength(rival, +1);
    }
    return &rival;
  }

  void add_strength(Rival& rival, int delta) {
    stronger_rival_counts_[delta > 0 ? rival.strength : rival.strength - 1] += delta;
    rival.strength += delta;
  }

  /// Adds (`sign` = +1) or removes (-1) the current contribution of head `index`.
  void add_contribution(std::size_t index, int sign) {
    const Head& head = heads_[index];
    const bool is_trusted = !filter_ || filter_->trusted[index];
    const bool is_uncertain = filter_ && head.influence_count >= filter_->flip_thresholds[index];
    if (head.is_lost) {
      lead_ -= sign;
    } else if (head.rival) {
      if (is_trusted || is_uncertain) add_strength(*head.rival, sign);
    } else if (votes_[index] == winner_ && is_trusted && !is_uncertain) {
      lead_ += sign;
    }
  }

  void set_lost(std::size_t lost_head, int sign) {
    add_contribution(lost_head, -1);
    heads_[lost_head].is_lost = sign > 0;
    add_contribution(lost_head, +1);
    if (!filter_) return;
    for (std::size_t head = 0; head < heads_.size(); ++head) {
      if (!filter_->influences(lost_head, head)) continue;
      add_contribution(head, -1);
      heads_[head].influence_count += sign;
      add_contribution(head, +1);
    }
  }

  std::span<const Label> votes_;
  Label winner_;
  const TrustFilter* filter_;
  int unvoted_strength_;
  int lead_ = 0;
  std::vector<Rival> rivals_;
  std::vector<Head> heads_;
  /// For each strength, the number of rivals above it.
  std::vector<int> stronger_rival_counts_;
};

}  // namespace

CheapestAttack find_cheapest_attack(std::span<const Label> votes, Label winner, LabelSet label_set,
                                    std::size_t group_count, const TrustFilter* filter) {
  Margins margins(votes, winner, label_set, filter);
  const auto lose_period = [&](std::size_t period) {
    for (std::size_t group = 0; group < group_count; ++group)
      margins.lose_head(period * group_count + group);
  };
  const auto restore_period = [&](std::size_t period) {
    for (std::size_t group = 0; group < group_count; ++group)
      margins.restore_head(period * group_count + group);
  };
  // No winner survives the loss of every head, because a rival always exists.
  const std::size_t period_count = votes.size() / group_count;
  CheapestAttack attack{.suffix = 0, .start = 0, .stop = period_count, .rival = unvoted};
  std::size_t start = 0;
  for (std::size_t stop = 1; stop <= period_count; ++stop) {
    lose_period(stop - 1);
    for (; !margins.is_certified(); restore_period(start++)) {
      if (stop - start > attack.stop - attack.start) continue;
      attack.start = start;
      attack.stop = stop;
    }
  }
  attack.suffix = period_count - start;

  while (start < period_count) restore_period(start++);
  for (std::size_t period = attack.start; period < attack.stop; ++period) lose_period(period);
  attack.rival = margins.find_strongest_rival();
  return attack;
}

}  // namespace tempreg
