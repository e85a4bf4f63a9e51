// A view of the caller's votes, and the set of valid labels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shared/matrix.h"

namespace tempreg {

using Label = std::int32_t;

inline constexpr Label abstention = -1;
/// Represents the strongest label without votes. It never appears among the votes.
inline constexpr Label unvoted = -2;

/// Integers of shape (rows, heads).
struct Votes : Matrix {
  bool is_signed;
  /// The number of row 0 in error messages, for a caller that passes blocks.
  std::size_t first_row;

  /// Calls `callback.operator()<Integer>()` with the type of the items.
  template <class Callback>
  auto visit(Callback callback) const {
    const auto visit_by_sign = [&]<class Signed, class Unsigned>(Signed, Unsigned) {
      return is_signed ? callback.template operator()<Signed>()
                       : callback.template operator()<Unsigned>();
    };
    if (item_size == 1) return visit_by_sign(std::int8_t{}, std::uint8_t{});
    if (item_size == 2) return visit_by_sign(std::int16_t{}, std::uint16_t{});
    if (item_size == 4) return visit_by_sign(std::int32_t{}, std::uint32_t{});
    return visit_by_sign(std::int64_t{}, std::uint64_t{});
  }
};

struct LabelSet {
  Label max_label;
  /// Whether an attacker can invent a label, which then wins every tie.
  bool is_open;
};

/// Returns one vote. Throws with `row` and `head` unless it is in `label_set` or an abstention.
Label read_checked_vote(const Votes& votes, std::size_t row, std::size_t head, LabelSet label_set);

}  // namespace tempreg
