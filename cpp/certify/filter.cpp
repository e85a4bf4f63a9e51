#include "certify/filter.h"

#include <algorithm>

namespace tempreg {

TrustFilter::TrustFilter(std::span<const bool> near, std::size_t head_count)
    : trusted(head_count), flip_thresholds(head_count), near_(near) {
  const std::size_t quorum = compute_quorum(head_count);
  for (std::size_t head = 0; head < head_count; ++head) {
    const std::size_t near_count =
        std::ranges::count(near.subspan(head * head_count, head_count), true);
    trusted[head] = near_count >= quorum;
    flip_thresholds[head] = trusted[head] ? near_count - quorum + 1 : quorum - near_count;
  }
}

HeadRoles::HeadRoles(std::span<const bool> lost_heads, const TrustFilter* filter)
    : trusted(lost_heads.size(), true), sure(trusted), possible(trusted) {
  const std::size_t head_count = lost_heads.size();
  if (filter) trusted = filter->trusted;
  std::vector<std::uint32_t> influence_counts(head_count);
  for (std::size_t lost_head = 0; lost_head < head_count; ++lost_head) {
    if (!lost_heads[lost_head]) continue;
    ++lost_count;
    if (!filter) continue;
    for (std::size_t head = 0; head < head_count; ++head)
      influence_counts[head] += filter->influences(lost_head, head);
  }
  for (std::size_t head = 0; head < head_count; ++head) {
    const bool is_uncertain = filter && influence_counts[head] >= filter->flip_thresholds[head];
    sure[head] = !lost_heads[head] && trusted[head] && !is_uncertain;
    possible[head] = !lost_heads[head] && (trusted[head] || is_uncertain);
  }
}

}  // namespace tempreg
