#include "encoder/layers.h"

#include <stdexcept>

namespace tempreg {
namespace {

template <class T>
bool has_valid_shapes(const Attention<T>& attention) {
  const auto& [projected, lengths, head_count, head_width, bias, attended] = attention;
  if (head_count == 0 || head_width == 0 || head_width % width_unit != 0) return false;
  const std::size_t bias_radius = bias.size() / head_count / 2;
  std::size_t token_count = 0;
  for (const std::int32_t length : lengths) {
    if (length <= 0 || (!bias.empty() && length + width_unit > bias_radius)) return false;
    token_count += length;
  }
  return attended.size() == token_count * head_count * head_width &&
         projected.size() == 3 * attended.size();
}

template <class T>
bool has_valid_shapes(const Residual<T>& residual) {
  const std::size_t width = residual.scale.size(), size = residual.states.size();
  return width > 0 && width % width_unit == 0 && residual.shift.size() == width &&
         size % width == 0 && residual.update.size() == size;
}

}  // namespace

void run_layer_step(const LayerStep& step) {
  if (!std::visit([](const auto& typed_step) { return has_valid_shapes(typed_step); }, step)) {
    throw std::invalid_argument(
        "Shape mismatch: widths must agree and be multiples of WIDTH_UNIT, lengths must be "
        "positive and sum to the token count, and bias must cover the longest text.");
  }
  dispatch([&]<Isa isa>() { run_step_unchecked<isa>(step); });
}

}  // namespace tempreg
