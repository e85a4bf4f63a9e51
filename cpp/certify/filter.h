// The effect on the trust set of an attacker who forges the distances to lost heads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace tempreg {

/// Returns the number of other sources that a source must be near to be trusted.
constexpr std::size_t compute_quorum(std::size_t source_count) { return source_count / 2; }

/// The trusted heads, and the number of losses that makes each head's trust uncertain.
///
/// The attacker can make a lost head far from the heads that it was near, and the reverse. So it
/// *influences* the trusted heads near it and the untrusted heads far from it. Once
/// `flip_thresholds[i]` of the heads that influence `i` are lost, `i` is *uncertain*: its vote
/// counts for a rival, but not for the winner.
class TrustFilter {
 public:
  /// `near` is a symmetric matrix of shape (heads, heads) with a false diagonal.
  TrustFilter(std::span<const bool> near, std::size_t head_count);

  std::size_t head_count() const { return trusted.size(); }
  bool influences(std::size_t lost_head, std::size_t head) const {
    return near_[lost_head * head_count() + head] == static_cast<bool>(trusted[head]);
  }

  std::vector<std::uint8_t> trusted;
  std::vector<std::uint32_t> flip_thresholds;

 private:
  std::span<const bool> near_;
};

/// Masks of shape (heads,) that classify the heads, given the lost ones.
struct HeadRoles {
  /// If `filter` is null, every head is trusted and none is uncertain.
  HeadRoles(std::span<const bool> lost_heads, const TrustFilter* filter);

  std::vector<std::uint8_t> trusted;   ///< Trusted before the loss.
  std::vector<std::uint8_t> sure;      ///< Clean, and trusted under all forged distances.
  std::vector<std::uint8_t> possible;  ///< Clean, and trusted under some forged distances.
  std::size_t lost_count = 0;
};

}  // namespace tempreg
