#include "certify/timeline.h"

#include <algorithm>

namespace tempreg {

std::vector<std::size_t> list_group_choices(std::size_t group_count, std::size_t lost_count) {
  if (lost_count == 0) return {};
  std::size_t choice_count = 1;
  for (std::size_t index = 0; index < std::min(lost_count, group_count - lost_count); ++index) {
    choice_count = choice_count * (group_count - index) / (index + 1);
    if (choice_count > max_choice_count) return {};
  }
  std::vector<std::size_t> choices;
  std::vector<std::uint8_t> is_lost(group_count);
  std::fill_n(is_lost.begin(), lost_count, 1);
  do {
    for (std::size_t group = 0; group < group_count; ++group) {
      if (is_lost[group]) choices.push_back(group);
    }
  } while (std::ranges::prev_permutation(is_lost).found);
  return choices;
}

}  // namespace tempreg
