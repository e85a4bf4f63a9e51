// Certification of one row against all rivals at once, with a sliding window of lost heads.
#pragma once

#include <cstddef>
#include <span>

#include "certify/filter.h"
#include "certify/votes.h"

namespace tempreg {

struct CheapestAttack {
  /// The largest number of newest periods whose loss does not change the winner.
  std::size_t suffix;
  /// The shortest window of periods whose loss can change the winner; of several, the newest.
  std::size_t start, stop;
  /// The strongest rival once that window is lost, or `unvoted` if a label without votes is as
  /// strong.
  Label rival;
};

/// Slides a window over the heads: O(heads) for any number of rivals, or O(heads^2) with `filter`.
///
/// `votes` has shape (heads,), and `winner` is its plurality label, not an abstention. Each period
/// has `group_count` heads. `filter` may be null.
CheapestAttack find_cheapest_attack(std::span<const Label> votes, Label winner, LabelSet label_set,
                                    std::size_t group_count, const TrustFilter* filter);

}  // namespace tempreg
