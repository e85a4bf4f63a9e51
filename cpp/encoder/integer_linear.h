// A linear layer quantized to 16-bit integers. AVX2 multiplies twice as many of those at once as
// floats, and has no other 16-bit type.
//
// Each row of the inputs and of the weights is scaled to a fixed Euclidean norm, and rounded. By
// the Cauchy-Schwarz inequality no sum can then overflow, for any values. The sums are exact, so a
// row's result is bitwise independent of the other rows. The rounding error is about 1e-5 of the
// product of the two norms, which is a few times less than bfloat16's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "encoder/layers.h"
#include "shared/dispatch.h"

namespace tempreg {

/// The weights of `width_unit` outputs for two neighbouring inputs, which fill a cache line.
struct alignas(64) WeightPairs {
  std::int16_t by_output[width_unit][2];
};

struct IntegerLinear {
  /// `weights` has shape (outputs, inputs), both multiples of `width_unit`. `biases`: (outputs,).
  IntegerLinear(std::span<const float> weights, std::span<const float> biases);

  /// Fills `results`, of shape (rows, outputs), with `values`, of shape (rows, inputs), times the
  /// weights plus the bias, followed by GELU if `use_gelu`. A non-finite row gives a non-finite
  /// result. Like the constructor, it throws `std::invalid_argument` on a shape mismatch.
  void apply(std::span<const float> values, bool use_gelu, std::span<float> results) const;

  std::size_t input_count, output_count;
  /// Shape (outputs / width_unit, inputs / 2).
  std::vector<WeightPairs> panels;
  /// Shape (outputs,): the quantization scale of each row of weights.
  std::vector<float> scales;
  std::vector<float> bias;
};

// The kernels of IntegerLinear, in simd/integer_linear.cpp.

/// Quantizes `row` to `integers`, both of shape (inputs,), and returns the scale.
template <Isa>
float quantize_row(std::span<const float> row, std::int16_t* integers);

template <Isa>
void apply_unchecked(const IntegerLinear& layer, std::span<const float> values, bool use_gelu,
                     float* results);

}  // namespace tempreg
