// One row per lane. A single pass over a head's scores finds the two highest.
#include "heads/argmax.h"

#include <cmath>
#include <limits>
#include <vector>

#include "shared/simd/vector.h"

namespace tempreg::TEMPREG_ISA {
namespace {

/// Loads `count` items. Unused lanes are 0.
template <class T>
Vector<T> load_partial(const T* source_data, std::size_t count) {
  if (count >= lanes<T>) return load<Vector<T>>(source_data);
  Vector<T> items{};
  for (std::size_t lane = 0; lane < count; ++lane) items[lane] = source_data[lane];
  return items;
}

template <class T>
double compute_norm(std::span<const T> items) {
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (std::size_t i = 0; i < items.size(); ++i) squares += double{items[i]} * items[i];
  return std::sqrt(squares);
}

/// The two highest scores so far in each lane, and the label of the first.
template <class T>
struct TopTwo {
  Vector<T> best = splat<T>(-std::numeric_limits<T>::infinity());
  Vector<T> second = best;
  Vector<T> label{};

  void update(Vector<T> score, Vector<T> new_label) {
    label = best < score ? new_label : label;
    second = max(second, min(best, score));
    best = max(best, score);
  }
};

template <class T>
class ArgmaxFinder {
 public:
  explicit ArgmaxFinder(const LinearProducts<T>& batch)
      : batch_(batch), top_twos_((batch.row_count + lanes<T> - 1) / lanes<T>) {
    for (std::size_t row = 0; row < batch.row_count; ++row) {
      input_norms_.push_back(compute_norm(batch.inputs.subspan(row * batch.width, batch.width)));
    }
  }

  /// Fills `votes`, of shape (rows,), for the head with the labels [`first_label`, `end_label`).
  void compute_votes(std::size_t first_label, std::size_t end_label, double max_norm,
                     std::span<std::int16_t> votes) {
    find_top_two(first_label, end_label);
    for (std::size_t row = 0; row < votes.size(); ++row) {
      const TopTwo<T>& top_two = top_twos_[row / lanes<T>];
      const std::size_t lane = row % lanes<T>;
      const double cutoff = compute_cutoff(top_two.best[lane], max_norm * input_norms_[row]);
      votes[row] = top_two.second[lane] < cutoff
                       ? static_cast<std::int16_t>(top_two.label[lane])
                       : resolve_near_tie(first_label, end_label, row, cutoff);
    }
  }

 private:
  using Limits = std::numeric_limits<T>;

  void find_top_two(std::size_t first_label, std::size_t end_label) {
    const std::size_t row_count = batch_.row_count;
    const bool has_row_offsets = batch_.has_row_offsets();
    top_twos_.assign(top_twos_.size(), {});
    for (std::size_t label = first_label; label < end_label; ++label) {
      const T* products = &batch_.products[label * row_count];
      const T* offsets = &batch_.offsets[has_row_offsets ? label * row_count : label];
      const Vector<T> index = splat<T>(label - first_label), bias = splat<T>(*offsets);
      for (std::size_t row = 0; row < row_count; row += lanes<T>) {
        const Vector<T> offset =
            has_row_offsets ? load_partial(offsets + row, row_count - row) : bias;
        top_twos_[row / lanes<T>].update(load_partial(products + row, row_count - row) + offset,
                                         index);
      }
    }
  }

  /// Returns the score below which no label can exceed `best` when recomputed, or NaN if a sum may
  /// have overflowed. In any order, the error of a sum of n products is below n * epsilon / 2 *
  /// `norm_product`. The bound covers both labels' sums, as computed and as recomputed.
  double compute_cutoff(double best, double norm_product) const {
    if (!(norm_product + std::abs(best) < Limits::max() / 2)) return Limits::quiet_NaN();
    constexpr double rounding = double{Limits::epsilon()} + std::numeric_limits<double>::epsilon();
    const double term_count = static_cast<double>(batch_.width + 2);
    return best - rounding * (term_count * norm_product + 4 * std::abs(best)) -
           4 * term_count * Limits::min();
  }

  std::int16_t resolve_near_tie(std::size_t first_label, std::size_t end_label, std::size_t row,
                                double cutoff) const {
    std::size_t winner = first_label;
    double best = -std::numeric_limits<double>::infinity();
    for (std::size_t label = first_label; label < end_label; ++label) {
      const std::size_t cell = label * batch_.row_count + row;
      const T offset = batch_.offsets[batch_.has_row_offsets() ? cell : label];
      if (batch_.products[cell] + offset < cutoff) continue;
      const double score = recompute_product(batch_, label, row) + offset;
      if (best < score) {
        best = score;
        winner = label;
      }
    }
    return static_cast<std::int16_t>(winner - first_label);
  }

  LinearProducts<T> batch_;
  std::vector<TopTwo<T>> top_twos_;
  std::vector<double> input_norms_;
};

template <class T>
void compute_all_votes(const LinearProducts<T>& batch, std::span<std::int16_t> votes) {
  if (votes.empty()) return;
  ArgmaxFinder<T> finder(batch);
  for (std::size_t head = 0, first_label = 0; head < batch.label_counts.size(); ++head) {
    const std::size_t end_label = first_label + batch.label_counts[head];
    finder.compute_votes(first_label, end_label, batch.max_norms[head],
                         votes.subspan(head * batch.row_count, batch.row_count));
    first_label = end_label;
  }
}

}  // namespace
}  // namespace tempreg::TEMPREG_ISA

template <>
void tempreg::compute_argmax_unchecked<tempreg::Isa::TEMPREG_ISA>(const AnyLinearProducts& batch,
                                                                  std::span<std::int16_t> votes) {
  std::visit([&](const auto& typed_batch) { TEMPREG_ISA::compute_all_votes(typed_batch, votes); },
             batch);
}
