// Attention has one query per lane, so that its softmax needs no reduction across lanes.
#include "encoder/layers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <vector>

#include "shared/simd/vector.h"

namespace tempreg::TEMPREG_ISA {
namespace {

using Floats = Vector<float>;
using Bits = Vector<std::uint32_t>;
using Bfloat16s = Vector<Bfloat16, vector_bytes / 2>;

constexpr std::size_t lane_count = lanes<float>;
/// The number of independent accumulators, enough to hide the latency of a multiply-add.
constexpr std::size_t tile_size = 8;

Floats load_floats(const float* source_data) { return load<Floats>(source_data); }

Floats load_floats(const Bfloat16* source_data) {
  return reinterpret_cast<Floats>(__builtin_convertvector(load<Bfloat16s>(source_data), Bits)
                                  << 16);
}

void store_floats(float* destination, Floats values) { store(destination, values); }

/// Rounds to nearest, ties to even.
void store_floats(Bfloat16* destination, Floats values) {
  const auto bits = reinterpret_cast<Bits>(values);
  store(destination,
        __builtin_convertvector((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, Bfloat16s));
}

/// Returns exp(`x`) for `x` <= 0, with a relative error below 1e-5.
Floats compute_exp(Floats x) {
  const Floats power = max(splat<float>(-100), x * std::numbers::log2e_v<float>);
  const Floats rounded = power + rounding_bias;
  const Floats remainder = (power - (rounded - rounding_bias)) * std::numbers::ln2_v<float>;
  Floats series = splat<float>(1.0f / 720);
  for (const float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * remainder + coefficient;
  }
  return series * reinterpret_cast<Floats>((reinterpret_cast<Bits>(rounded) + 127) << 23);
}

/// Items at `data[row * row_stride + column * column_stride]`.
struct StridedMatrix {
  const float* data;
  std::size_t row_stride, column_stride;
};

/// Returns, for each of `tile_size` columns of `weights`, the weighted sum of `count` vectors.
[[gnu::always_inline]] inline std::array<Floats, tile_size> compute_weighted_sums(
    const float* vectors, std::size_t stride, StridedMatrix weights, std::size_t count) {
  std::array<Floats, tile_size> sums{};
  for (std::size_t row = 0; row < count; ++row) {
    const Floats vector = load_floats(vectors + row * stride);
    const float* weight = weights.data + row * weights.row_stride;
#pragma GCC unroll 8
    for (std::size_t column = 0; column < tile_size; ++column) {
      sums[column] += vector * weight[column * weights.column_stride];
    }
  }
  return sums;
}

/// Buffers for one head of one text, widened to floats. Tiles overrun into padding rows.
template <class T>
class AttentionHead {
 public:
  AttentionHead(const Attention<T>& attention, std::size_t max_length)
      : width_(attention.head_width),
        stride_(attention.head_count * width_),
        queries_(width_ * lane_count),
        keys_((max_length + tile_size) * width_),
        values_(max_length * width_),
        scores_((max_length + tile_size) * lane_count) {}

  /// `bias` is null, or points at the item for `query == key`.
  void compute_attention(const T* projected, std::size_t length, const float* bias, T* attended) {
    for (std::size_t token = 0; token < length; ++token) {
      const T* row = projected + token * 3 * stride_;
      for (std::size_t offset = 0; offset < width_; offset += lane_count) {
        store_floats(&keys_[token * width_ + offset], load_floats(row + stride_ + offset));
        store_floats(&values_[token * width_ + offset], load_floats(row + 2 * stride_ + offset));
      }
    }
    for (std::size_t first = 0; first < length; first += lane_count) {
      const std::size_t count = std::min(lane_count, length - first);
      load_queries(projected + first * 3 * stride_, count);
      compute_scores(length);
      sum_values(apply_softmax(length, bias ? bias + first : nullptr), length, count,
                 attended + first * stride_);
    }
  }

 private:
  void load_queries(const T* rows, std::size_t count) {
    const float scale = 1 / std::sqrt(static_cast<float>(width_));
    for (std::size_t offset = 0; offset < width_; offset += lane_count) {
      Square square{};
      for (std::size_t query = 0; query < count; ++query) {
        square[query] = load_floats(rows + query * 3 * stride_ + offset) * scale;
      }
      transpose(square);
      store(&queries_[offset * lane_count], square);
    }
  }

  void compute_scores(std::size_t length) {
    for (std::size_t key = 0; key < length; key += tile_size) {
      const StridedMatrix keys{&keys_[key * width_], 1, width_};
      store(&scores_[key * lane_count],
            compute_weighted_sums(queries_.data(), lane_count, keys, width_));
    }
  }

  /// Converts the scores to unnormalised weights, and returns each query's normalising factor.
  Floats apply_softmax(std::size_t length, const float* bias) {
    Floats max_score = splat<float>(std::numeric_limits<float>::lowest()), sum{};
    for (std::size_t key = 0; key < length; ++key) {
      float* scores = &scores_[key * lane_count];
      if (bias) store_floats(scores, load_floats(scores) + load_floats(bias - key));
      max_score = max(max_score, load_floats(scores));
    }
    for (std::size_t key = 0; key < length; ++key) {
      const Floats weights = compute_exp(load_floats(&scores_[key * lane_count]) - max_score);
      store_floats(&scores_[key * lane_count], weights);
      sum += weights;
    }
    return 1 / sum;
  }

  void sum_values(Floats scales, std::size_t length, std::size_t count, T* attended) const {
    for (std::size_t first = 0; first < count; first += tile_size) {
      for (std::size_t offset = 0; offset < width_; offset += lane_count) {
        const auto sums = compute_weighted_sums(&values_[offset], width_,
                                                {&scores_[first], lane_count, 1}, length);
        for (std::size_t query = first; query < std::min(first + tile_size, count); ++query) {
          store_floats(attended + query * stride_ + offset, sums[query - first] * scales[query]);
        }
      }
    }
  }

  std::size_t width_, stride_;
  std::vector<float> queries_, keys_, values_, scores_;
};

template <class T>
void run_step(const Attention<T>& attention) {
  const auto& [projected, lengths, head_count, head_width, bias, attended] = attention;
  if (lengths.empty()) return;
  AttentionHead<T> head(attention, std::ranges::max(lengths));
  const std::size_t width = head_count * head_width, bias_width = bias.size() / head_count;
  std::size_t token = 0;
  for (const std::size_t length : lengths) {
    for (std::size_t index = 0; index < head_count; ++index) {
      const float* bias_center =
          bias.empty() ? nullptr : &bias[index * bias_width + bias_width / 2];
      const std::size_t column = index * head_width;
      head.compute_attention(&projected[token * 3 * width + column], length, bias_center,
                             &attended[token * width + column]);
    }
    token += length;
  }
}

template <class T>
void run_step(const Residual<T>& residual) {
  const std::size_t width = residual.scale.size();
  const float *scale = residual.scale.data(), *shift = residual.shift.data();
  for (std::size_t start = 0; start < residual.states.size(); start += width) {
    float* states = &residual.states[start];
    T* update = &residual.update[start];
    Floats sum{}, squares{};
    for (std::size_t offset = 0; offset < width; offset += lane_count) {
      const Floats values = load_floats(states + offset) + load_floats(update + offset);
      store_floats(states + offset, values);
      sum += values;
    }
    const float mean = reduce_sum(sum) / width;
    for (std::size_t offset = 0; offset < width; offset += lane_count) {
      const Floats centred = load_floats(states + offset) - mean;
      squares += centred * centred;
    }
    const float factor = 1 / std::sqrt(reduce_sum(squares) / width + residual.epsilon);
    for (std::size_t offset = 0; offset < width; offset += lane_count) {
      const Floats values =
          (load_floats(states + offset) - mean) * factor * load_floats(scale + offset) +
          load_floats(shift + offset);
      store_floats(states + offset, values);
      store_floats(update + offset, values);
    }
  }
}

}  // namespace
}  // namespace tempreg::TEMPREG_ISA

namespace tempreg {

template <>
void run_step_unchecked<Isa::TEMPREG_ISA>(const LayerStep& layer_step) {
  std::visit([](const auto& typed_step) { TEMPREG_ISA::run_step(typed_step); }, layer_step);
}

}  // namespace tempreg
