// One row per lane, so that an argmax is one comparison and two blends for each label.
#include "discrepancy/hits.h"

#include <array>
#include <limits>
#include <vector>

#include "shared/simd/vector.h"

namespace tempreg::TEMPREG_ISA {
namespace {

using Floats = Vector<float>;
using Labels = Vector<std::int32_t>;
constexpr std::size_t tile_rows = lanes<float>;

/// The highest score so far in each lane, and its label.
struct RunningArgmax {
  Floats score = Floats{} - std::numeric_limits<float>::infinity();
  Labels label = Labels{} - 1;

  void update(Floats new_score, std::int32_t new_label) {
    label = score < new_score ? Labels{} + new_label : label;
    score = max(score, new_score);
  }
};

/// The transposed scores of `tile_rows` rows: one vector for each column, then one of zeros.
class Tile {
 public:
  explicit Tile(LabelScores scores) : scores_(scores), columns_(scores.labels.size() + 1) {}

  /// Reads `row_count` rows. Unused lanes repeat the last row.
  void read_rows(std::size_t first, std::size_t row_count) {
    const std::size_t width = scores_.labels.size();
    std::array<const float*, tile_rows> rows;
    for (std::size_t lane = 0; lane < tile_rows; ++lane) {
      rows[lane] = scores_.values.data() + (first + min(lane, row_count - 1)) * width;
    }
    std::size_t column = 0;
    for (; column + tile_rows <= width; column += tile_rows) {
      Square square;
      for (std::size_t lane = 0; lane < tile_rows; ++lane) {
        square[lane] = load<Floats>(rows[lane] + column);
      }
      transpose(square);
      for (std::size_t i = 0; i < tile_rows; ++i) columns_[column + i] = square[i];
    }
    for (; column < width; ++column) {
      for (std::size_t lane = 0; lane < tile_rows; ++lane) {
        columns_[column][lane] = rows[lane][column];
      }
    }
  }

  Floats operator[](std::size_t column) const { return columns_[column]; }

  Labels compute_argmax(std::size_t first, std::size_t last) const {
    RunningArgmax best;
    for (; first < last; ++first) best.update(columns_[first], scores_.labels[first]);
    return best.label;
  }

 private:
  LabelScores scores_;
  std::vector<Floats> columns_;
};

/// A label of a pair of scorers, and its column in each one's tile, or else the zero column.
struct LabelColumns {
  std::int32_t label;
  std::uint32_t local, other;
};

/// For each other scorer, its labels merged with those of the local scorer.
class MergedLabels {
 public:
  explicit MergedLabels(const ScoredRows& rows) {
    constexpr auto sentinel = std::numeric_limits<std::int32_t>::max();
    const auto local = rows.local.labels, others = rows.others.labels;
    const auto local_zero_column = static_cast<std::uint32_t>(local.size());
    const auto other_zero_column = static_cast<std::uint32_t>(others.size());
    entries_.reserve(others.size() + local.size() * rows.label_counts.size());
    std::uint32_t j = 0;
    for (const std::int32_t width : rows.label_counts) {
      for (std::uint32_t i = 0, last = j + width; i < local.size() || j < last;) {
        const std::int32_t label =
            min(i < local.size() ? local[i] : sentinel, j < last ? others[j] : sentinel);
        const bool is_in_local = i < local.size() && local[i] == label;
        const bool is_in_other = j < last && others[j] == label;
        entries_.push_back(
            {label, is_in_local ? i : local_zero_column, is_in_other ? j : other_zero_column});
        i += is_in_local;
        j += is_in_other;
      }
      offsets_.push_back(entries_.size());
    }
  }

  std::span<const LabelColumns> operator[](std::size_t other) const {
    return {entries_.data() + offsets_[other], entries_.data() + offsets_[other + 1]};
  }

 private:
  std::vector<LabelColumns> entries_;
  std::vector<std::size_t> offsets_{0};
};

void accumulate_hits(const ScoredRows& rows, std::span<std::int32_t> hits) {
  const MergedLabels merged_labels(rows);
  Tile local(rows.local), others(rows.others);
  for (std::size_t first = 0; first < rows.truth.size(); first += tile_rows) {
    const std::size_t row_count = min(tile_rows, rows.truth.size() - first);
    local.read_rows(first, row_count);
    others.read_rows(first, row_count);
    Labels truth{};
    std::memcpy(&truth, &rows.truth[first], row_count * sizeof(std::int32_t));
    const Labels local_prediction = local.compute_argmax(0, rows.local.labels.size());

    std::int32_t* counts = hits.data();
    for (std::size_t other = 0, column = 0; other < rows.label_counts.size(); ++other) {
      RunningArgmax positive_argmax, negative_argmax;
      for (const LabelColumns& entry : merged_labels[other]) {
        const Floats difference = local[entry.local] - others[entry.other];
        positive_argmax.update(difference, entry.label);
        negative_argmax.update(-difference, entry.label);
      }
      const Labels other_prediction =
          others.compute_argmax(column, column + rows.label_counts[other]);
      column += rows.label_counts[other];
      for (const Labels prediction :
           {positive_argmax.label, negative_argmax.label, local_prediction, other_prediction}) {
        const Labels is_correct = prediction == truth;  // -1 where true.
        for (std::size_t lane = 0; lane < row_count; ++lane) {
          counts[rows.strata[first + lane]] -= is_correct[lane];
        }
        counts += rows.stratum_count;
      }
    }
  }
}

}  // namespace
}  // namespace tempreg::TEMPREG_ISA

template <>
void tempreg::count_hits_unchecked<tempreg::Isa::TEMPREG_ISA>(const ScoredRows& rows,
                                                              std::span<std::int32_t> hits) {
  TEMPREG_ISA::accumulate_hits(rows, hits);
}
