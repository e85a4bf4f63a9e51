// One output per lane. A tile of rows is multiplied by one panel, with all sums in registers.
#include "encoder/integer_linear.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <numbers>

#include "shared/simd/vector.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace tempreg::TEMPREG_ISA {
namespace {

using Floats = Vector<float>;
/// A lane holds either a sum or a pair of 16-bit integers.
using Words = Vector<std::int32_t>;

constexpr std::size_t lane_count = lanes<float>, panel_vectors = width_unit / lane_count;
/// Twelve sums leave four of AVX2's registers for the factors.
constexpr std::size_t tile_rows = 12 / panel_vectors;
/// This many rows and their results stay in the L2 cache while the weights are streamed.
constexpr std::size_t block_rows = 48;
/// The norm of a quantized row. It fits in 16 bits, and its square in 31 with a rounding margin.
constexpr float target_norm = 32'000;

/// Adds, in each lane, the products of the two pairs' first items and of their second items.
[[gnu::always_inline]] inline void add_products(Words& sums, Words a, Words b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  sums += reinterpret_cast<Words>(
      _mm256_madd_epi16(reinterpret_cast<__m256i>(a), reinterpret_cast<__m256i>(b)));
  asm("" : "+x"(sums));  // Otherwise GCC hoists all products, and spills registers.
#else
  sums += (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

/// Stores the integer products of `tile_height` rows and one panel in `results`.
template <std::size_t tile_height>
void multiply_tile(const IntegerLinear& layer, const std::int16_t* values, const WeightPairs* panel,
                   std::size_t row_count, float* results) {
  if constexpr (tile_height > 1) {
    if (row_count < tile_height)
      return multiply_tile<tile_height - 1>(layer, values, panel, row_count, results);
  }
  const std::size_t input_count = layer.input_count, output_count = layer.output_count;
  Words sums[tile_height * panel_vectors] = {};
#pragma GCC unroll 2
  for (const WeightPairs& pairs : std::span(panel, input_count / 2)) {
#pragma GCC unroll 12
    for (std::size_t index = 0; index < tile_height * panel_vectors; ++index) {
      const auto pair = load<std::int32_t>(values + index / panel_vectors * input_count);
      add_products(sums[index], splat<std::int32_t>(pair),
                   load<Words>(pairs.by_output[index % panel_vectors * lane_count]));
    }
    values += 2;
  }
#pragma GCC unroll 12
  for (std::size_t index = 0; index < tile_height * panel_vectors; ++index) {
    store(results + index / panel_vectors * output_count + index % panel_vectors * lane_count,
          sums[index]);
  }
}

/// Returns x times the normal distribution function, to within 3e-6. The tail is formula 7.1.28 of
/// Abramowitz and Stegun's handbook.
Floats compute_gelu(Floats x) {
  const Floats magnitude = min(max(x, -x), splat<float>(6));  // The tail is negligible beyond 6.
  const Floats z = magnitude * (1 / std::numbers::sqrt2_v<float>);
  Floats series = splat<float>(0.0000430638f);
  for (const float coefficient :
       {0.0002765672f, 0.0001520143f, 0.0092705272f, 0.0422820123f, 0.0705230784f, 1.0f}) {
    series = series * z + coefficient;
  }
  for (int squaring = 0; squaring < 4; ++squaring) series *= series;
  return max(x, Floats{}) - 0.5f * magnitude / series;
}

/// Converts a row's integer sums to floats in place, and applies the bias and GELU.
void dequantize_row(const IntegerLinear& layer, float row_scale, bool use_gelu, float* row) {
  const float *scales = layer.scales.data(), *bias = layer.bias.data();
  for (std::size_t offset = 0, output_count = layer.output_count; offset < output_count;
       offset += lane_count) {
    const Floats sums = __builtin_convertvector(load<Words>(row + offset), Floats);
    const Floats results =
        sums * row_scale * load<Floats>(scales + offset) + load<Floats>(bias + offset);
    store(row + offset, use_gelu ? compute_gelu(results) : results);
  }
}

}  // namespace
}  // namespace tempreg::TEMPREG_ISA

namespace tempreg {

using namespace TEMPREG_ISA;

template <>
[[gnu::noinline]] float quantize_row<isa>(std::span<const float> row, std::int16_t* integers) {
  // Squares that underflow are lost, and this exceeds their total contribution.
  constexpr float min_norm = 1e-15f;
  Floats squares{};
  for (std::size_t offset = 0; offset < row.size(); offset += lane_count) {
    squares += load<Floats>(&row[offset]) * load<Floats>(&row[offset]);
  }
  const float norm = std::sqrt(reduce_sum(squares)) + min_norm;
  if (!std::isfinite(norm)) {
    std::fill_n(integers, row.size(), 0);
    return norm;  // A non-finite scale makes the row's results non-finite.
  }
  const float inverse_scale = target_norm / norm;
  for (std::size_t offset = 0; offset < row.size(); offset += lane_count) {
    const Floats rounded = load<Floats>(&row[offset]) * inverse_scale + rounding_bias;
    store(integers + offset, __builtin_convertvector(reinterpret_cast<Words>(rounded),
                                                     Vector<std::int16_t, vector_bytes / 2>));
  }
  return norm / target_norm;
}

template <>
void apply_unchecked<isa>(const IntegerLinear& layer, std::span<const float> values, bool use_gelu,
                          float* results) {
  const std::size_t input_count = layer.input_count, output_count = layer.output_count;
  const auto integers = std::make_unique_for_overwrite<std::int16_t[]>(block_rows * input_count);
  std::array<float, block_rows> row_scales;
  while (!values.empty()) {
    const std::size_t row_count = std::min(block_rows, values.size() / input_count);
    for (std::size_t row = 0; row < row_count; ++row) {
      row_scales[row] = quantize_row<isa>(values.subspan(row * input_count, input_count),
                                          &integers[row * input_count]);
    }
    for (std::size_t output = 0; output < output_count; output += width_unit) {
      const WeightPairs* panel = &layer.panels[output / width_unit * input_count / 2];
      for (std::size_t row = 0; row < row_count; row += tile_rows) {
        multiply_tile<tile_rows>(layer, &integers[row * input_count], panel, row_count - row,
                                 results + row * output_count + output);
      }
    }
    for (std::size_t row = 0; row < row_count; ++row, results += output_count) {
      dequantize_row(layer, row_scales[row], use_gelu, results);
    }
    values = values.subspan(row_count * input_count);
  }
}

}  // namespace tempreg
