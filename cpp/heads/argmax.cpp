#include "heads/argmax.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <stdexcept>

namespace tempreg {
namespace {

template <class T>
bool has_valid_shapes(const LinearProducts<T>& batch, std::size_t vote_count) {
  const auto& [row_count, width, label_counts, max_norms, weights, inputs, products, offsets] =
      batch;
  const auto is_valid_count = [](std::int32_t count) {
    return count >= 1 && count <= std::numeric_limits<std::int16_t>::max();
  };
  const std::size_t label_count =
      std::accumulate(label_counts.begin(), label_counts.end(), std::size_t{0});
  return std::ranges::all_of(label_counts, is_valid_count) &&
         max_norms.size() == label_counts.size() && weights.size() == label_count * width &&
         inputs.size() == row_count * width && products.size() == label_count * row_count &&
         vote_count == label_counts.size() * row_count &&
         (offsets.size() == label_count || batch.has_row_offsets());
}

}  // namespace

void compute_argmax(const AnyLinearProducts& batch, std::span<std::int16_t> votes) {
  if (!std::visit(
          [&](const auto& typed_batch) { return has_valid_shapes(typed_batch, votes.size()); },
          batch)) {
    throw std::invalid_argument(
        "Shape mismatch among label_counts, max_norms, weights, inputs, products, offsets and "
        "votes.");
  }
  dispatch([&]<Isa isa>() { compute_argmax_unchecked<isa>(batch, votes); });
}

// CMakeLists.txt keeps the compiler from fusing this file's multiplications and additions.
template <class T>
double recompute_product(const LinearProducts<T>& batch, std::size_t label, std::size_t row) {
  const auto weights = batch.weights.subspan(label * batch.width, batch.width);
  const auto inputs = batch.inputs.subspan(row * batch.width, batch.width);
  double sum = 0;
  for (std::size_t i = 0; i < batch.width; ++i) sum += double{weights[i]} * inputs[i];
  return sum;
}

template double recompute_product(const LinearProducts<float>&, std::size_t, std::size_t);
template double recompute_product(const LinearProducts<double>&, std::size_t, std::size_t);

}  // namespace tempreg
