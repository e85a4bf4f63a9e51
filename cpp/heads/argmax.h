// Each head's argmax label for each row, independent of the summation order of the matrix product.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <variant>

#include "shared/dispatch.h"

namespace tempreg {

/// Linear heads with concatenated labels, and the rows that they scored. `T` is a float type.
template <class T>
struct LinearProducts {
  std::size_t row_count;
  std::size_t width;
  /// Shape (heads,).
  std::span<const std::int32_t> label_counts;
  /// Shape (heads,): the largest Euclidean norm of each head's rows of `weights`.
  std::span<const double> max_norms;
  /// Shape (labels, width).
  std::span<const T> weights;
  /// Shape (rows, width).
  std::span<const T> inputs;
  /// Shape (labels, rows): `weights` times `inputs`, summed in any order.
  std::span<const T> products;
  /// Shape (labels,) or (labels, rows). Added to `products`.
  std::span<const T> offsets;

  bool has_row_offsets() const { return offsets.size() == products.size(); }
};

using AnyLinearProducts = std::variant<LinearProducts<float>, LinearProducts<double>>;

/// Fills `votes`, of shape (heads, rows), with an index into each head's labels. Linear in the
/// products, unless labels are within rounding error of the best: `recompute_product` then decides
/// among those, and a tie goes to the first. Throws `std::invalid_argument` on a shape mismatch.
void compute_argmax(const AnyLinearProducts& batch, std::span<std::int16_t> votes);

template <Isa>
void compute_argmax_unchecked(const AnyLinearProducts& batch, std::span<std::int16_t> votes);

/// Returns the dot product of a label's weights and a row, bitwise equal on every machine.
template <class T>
double recompute_product(const LinearProducts<T>& batch, std::size_t label, std::size_t row);

}  // namespace tempreg
