#include "heads/scores.h"

#include <cmath>

namespace tempreg {

// CMakeLists.txt keeps the compiler from fusing this file's multiplications and additions.
template <class T>
void compute_linear_probabilities(std::span<const T> inputs, std::span<const double> weights,
                                  std::size_t width, std::span<double> log_odds) {
  const std::size_t head_count = weights.size() / width;
  for (std::size_t row = 0; row < inputs.size() / width; ++row) {
    double* __restrict sums = log_odds.data() + row * head_count;
    for (std::size_t i = 0; i < width; ++i) {
      const double input = inputs[row * width + i];
      if (input == 0) continue;  // Most missing-value indicators are 0.
      const double* __restrict input_weights = weights.data() + i * head_count;
      for (std::size_t head = 0; head < head_count; ++head)
        sums[head] += input * input_weights[head];
    }
    for (std::size_t head = 0; head < head_count; ++head) {
      sums[head] = std::isnan(sums[head]) ? 0.5 : 1 / (1 + std::exp(-sums[head]));
    }
  }
}

template void compute_linear_probabilities(std::span<const float>, std::span<const double>,
                                           std::size_t, std::span<double>);
template void compute_linear_probabilities(std::span<const double>, std::span<const double>,
                                           std::size_t, std::span<double>);

}  // namespace tempreg
