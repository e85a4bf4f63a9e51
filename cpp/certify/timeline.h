// The mapping of heads to periods and source groups.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tempreg {

/// Head `period * group_count + group` belongs to that period and group. Period 0 is the oldest.
struct Timeline {
  std::size_t period_count;
  /// 1 for a vote without source groups.
  std::size_t group_count;
  /// From 1 to `period_count`.
  std::size_t coverage;
  std::int32_t lag;
  /// The number of groups that the attacker controls in every period. At most `group_count`.
  std::size_t lost_group_count;
};

/// Enumerating the choices of lost groups is exact, and takes time proportional to their number.
inline constexpr std::size_t max_choice_count = 256;

/// Returns all combinations of `lost_count` groups, of shape (choices, lost_count), or an empty
/// vector if there are more than `max_choice_count`.
std::vector<std::size_t> list_group_choices(std::size_t group_count, std::size_t lost_count);

}  // namespace tempreg
