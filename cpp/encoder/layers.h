// The operations of a transformer layer between its matrix products. Each text is processed
// separately, so its result is bitwise independent of the other texts in the batch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <variant>

#include "shared/dispatch.h"

namespace tempreg {

/// Every width is a multiple of this, and so of every instruction set's lanes.
inline constexpr std::size_t width_unit = 16;

/// The top 16 bits of a float.
using Bfloat16 = std::uint16_t;

/// Self-attention within each of several concatenated texts. `T` is `float` or `Bfloat16`.
template <class T>
struct Attention {
  /// Shape (tokens, 3, head_count, head_width): the queries, keys and values.
  std::span<const T> projected;
  /// Shape (texts,): the number of tokens of each text.
  std::span<const std::int32_t> lengths;
  std::size_t head_count;
  std::size_t head_width;
  /// Empty, or of shape (head_count, bias_width). Item `bias_width / 2 + query - key` is added to
  /// that score. Each half is at least `width_unit` longer than the longest text.
  std::span<const float> bias;
  /// The output, of shape (tokens, head_count, head_width).
  std::span<T> attended;
};

/// A residual connection followed by layer normalisation.
template <class T>
struct Residual {
  /// Shape (tokens, width). `update` is added, and each row is then normalised in place.
  std::span<float> states;
  /// Shape (tokens, width). Overwritten with the new states, rounded for the next product.
  std::span<T> update;
  /// Shape (width,).
  std::span<const float> scale, shift;
  float epsilon;
};

using LayerStep =
    std::variant<Attention<float>, Attention<Bfloat16>, Residual<float>, Residual<Bfloat16>>;

/// Throws `std::invalid_argument` on a shape mismatch.
void run_layer_step(const LayerStep& step);

template <Isa>
void run_step_unchecked(const LayerStep& step);

}  // namespace tempreg
