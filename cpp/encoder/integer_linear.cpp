#include "encoder/integer_linear.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace tempreg {
namespace {

/// With more inputs, rounding could increase a row's norm enough for a sum to overflow.
constexpr std::size_t max_input_count = 1 << 20;

void check_shapes(bool is_valid, const char* requirement) {
  if (!is_valid) throw std::invalid_argument(std::string("Shape mismatch: ") + requirement);
}

}  // namespace

IntegerLinear::IntegerLinear(std::span<const float> weights, std::span<const float> biases)
    : input_count(weights.size() / std::max<std::size_t>(biases.size(), 1)),
      output_count(biases.size()),
      panels(weights.size() / (2 * width_unit)),
      scales(output_count),
      bias(biases.begin(), biases.end()) {
  check_shapes(input_count > 0 && input_count <= max_input_count &&
                   input_count * output_count == weights.size(),
               "weights must be (bias.size, input_count), with input_count in [1, 2^20].");
  check_shapes(input_count % width_unit == 0 && output_count % width_unit == 0,
               "both dimensions of weights must be multiples of WIDTH_UNIT.");
  const auto quantize = dispatch([]<Isa isa>() { return &quantize_row<isa>; });
  std::vector<std::int16_t> row(input_count);
  for (std::size_t output = 0; output < output_count; ++output) {
    scales[output] = quantize(weights.subspan(output * input_count, input_count), row.data());
    WeightPairs* panel = &panels[output / width_unit * input_count / 2];
    for (std::size_t pair = 0; pair < input_count / 2; ++pair) {
      std::copy_n(&row[2 * pair], 2, panel[pair].by_output[output % width_unit]);
    }
  }
}

void IntegerLinear::apply(std::span<const float> values, bool use_gelu,
                          std::span<float> results) const {
  check_shapes(values.size() % input_count == 0 &&
                   results.size() == values.size() / input_count * output_count,
               "values must be (rows, input_count), and results (rows, output_count).");
  dispatch([&]<Isa isa>() { apply_unchecked<isa>(*this, values, use_gelu, results.data()); });
}

}  // namespace tempreg
