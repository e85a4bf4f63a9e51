#include "discrepancy/hits.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace tempreg {

void count_hits(const ScoredRows& rows, std::span<std::int32_t> hits) {
  const std::size_t row_count = rows.truth.size();
  const auto is_valid_stratum = [&](std::size_t stratum) { return stratum < rows.stratum_count; };
  const bool is_valid =
      rows.local.values.size() == row_count * rows.local.labels.size() &&
      rows.others.values.size() == row_count * rows.others.labels.size() &&
      std::ranges::all_of(rows.label_counts,
                          [](std::int32_t label_count) { return label_count >= 0; }) &&
      std::accumulate(rows.label_counts.begin(), rows.label_counts.end(), std::size_t{0}) ==
          rows.others.labels.size() &&
      rows.strata.size() == row_count && std::ranges::all_of(rows.strata, is_valid_stratum) &&
      hits.size() == rows.label_counts.size() * candidate_count * rows.stratum_count;
  if (!is_valid)
    throw std::invalid_argument(
        "Shape mismatch among scores, labels, label_counts, strata and hits.");
  dispatch([&]<Isa isa>() { count_hits_unchecked<isa>(rows, hits); });
}

}  // namespace tempreg
