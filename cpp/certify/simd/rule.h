// The interface of the rules, one for each radius.
//
// Call `reset(votes, winner)`, then `update_radius(rival)` for rivals of decreasing strength. Each
// call can only lower `radius`, the size of the largest loss that the winner survives.
// `compute_safe_strength()` then returns a strength up to which no rival can lower it further: the
// winner's lead after the worst such loss, assuming that the rival loses no vote.
#pragma once

#include <limits>

#include "certify/votes.h"
#include "shared/simd/vector.h"

namespace tempreg::TEMPREG_ISA {

/// A lane must hold twice the number of heads.
template <class T>
inline constexpr std::size_t max_head_count = std::numeric_limits<T>::max() / 2;

/// From this number of heads on, a few rivals take long enough to justify a checkpoint.
inline constexpr std::size_t min_heads_for_checkpoint = 256;

template <class T>
struct Winner {
  Vector<T> label, votes;
};

template <class T>
struct Rival {
  Vector<T> label;
  /// 1 if it wins a tie against the winner, else 0.
  Vector<T> tie;
  /// Its votes plus `tie`.
  Vector<T> strength;
};

/// Returns the rival that has no votes and loses ties. The margin over it is the winner's *lead*.
template <class T>
Rival<T> create_null_rival() {
  return {splat<T>(unvoted), Vector<T>{}, Vector<T>{}};
}

}  // namespace tempreg::TEMPREG_ISA
