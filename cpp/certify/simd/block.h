// Transposes a block of rows, one per lane, into one vector for each head.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "certify/votes.h"
#include "shared/simd/vector.h"

namespace tempreg::TEMPREG_ISA {

/// Converts `vote_count` votes to `T`. Returns whether all were from -1 to `max_label`.
template <class Integer, class T>
bool narrow_votes(const std::byte* source_data, std::ptrdiff_t stride, std::ptrdiff_t vote_count,
                  T* __restrict destination, Label max_label) {
  // After an unsigned addition of 1, one comparison checks both bounds.
  using Unsigned = std::make_unsigned_t<Integer>;
  constexpr Unsigned shift = std::is_signed_v<Integer>;
  Unsigned max_shifted_vote = 0;
  const auto convert_votes = [&](auto step) {
    for (std::ptrdiff_t index = 0; index < vote_count; ++index) {
      const auto vote = load<Integer>(source_data + index * step);
      max_shifted_vote =
          max(max_shifted_vote, static_cast<Unsigned>(static_cast<Unsigned>(vote) + shift));
      destination[index] = static_cast<T>(vote);
    }
  };
  // A step that is known at compile time lets the compiler vectorise the loop.
  constexpr std::integral_constant<std::ptrdiff_t, sizeof(Integer)> contiguous_stride;
  stride == contiguous_stride ? convert_votes(contiguous_stride) : convert_votes(stride);
  return max_shifted_vote <=
         std::min<std::uint64_t>(max_label, std::numeric_limits<Integer>::max()) + shift;
}

/// Lane `r` of `votes()[h]` is the vote of head `h` on row `r` of the block.
template <class T>
class VoteBlock {
  using V = Vector<T>;
  // Shuffles are cheap only within 16 bytes, so the transposition works on squares that wide.
  static constexpr std::size_t square_size = 16 / sizeof(T);

 public:
  VoteBlock(const Votes& source, LabelSet label_set)
      : source_(source),
        max_label_(std::min<Label>(label_set.max_label, std::numeric_limits<T>::max())),
        narrow_votes_(source.visit([]<class Integer>() { return &narrow_votes<Integer, T>; })),
        votes_(source.column_count + square_size),
        row_major_votes_(source.column_count * lanes<T> + square_size) {}

  std::span<const V> votes() const { return {votes_.data(), source_.column_count}; }

  /// Returns false if a vote is out of range, or too large for `T`. Unused lanes are abstentions.
  bool read_rows(RowRange rows) {
    const bool is_row_major = std::abs(source_.column_stride) <= std::abs(source_.row_stride);
    return is_row_major ? read_by_row(rows) : read_by_head(rows);
  }

 private:
  bool read_by_head(RowRange rows) {
    bool is_valid = true;
    for (std::size_t head = 0; head < source_.column_count; ++head) {
      votes_[head] = splat<T>(abstention);
      is_valid &=
          narrow_votes_(source_.get_address(rows.begin, head), source_.row_stride,
                        rows.end - rows.begin, reinterpret_cast<T*>(&votes_[head]), max_label_);
    }
    return is_valid;
  }

  bool read_by_row(RowRange rows) {
    const std::size_t head_count = source_.column_count, row_count = rows.end - rows.begin;
    const bool is_contiguous =
        source_.row_stride == source_.column_stride * static_cast<std::ptrdiff_t>(head_count);
    const std::size_t rows_per_run = is_contiguous ? row_count : 1;
    bool is_valid = true;
    for (std::size_t row = 0; row < row_count; row += rows_per_run) {
      is_valid &=
          narrow_votes_(source_.get_address(rows.begin + row, 0), source_.column_stride,
                        rows_per_run * head_count, &row_major_votes_[row * head_count], max_label_);
    }
    std::fill_n(&row_major_votes_[row_count * head_count], (lanes<T> - row_count) * head_count,
                abstention);
    for (std::size_t head = 0; head < head_count; head += square_size) {
      transpose_columns(&row_major_votes_[head], head_count, &votes_[head]);
    }
    return is_valid;
  }

  /// Transposes `square_size` columns of all rows into as many vectors.
  static void transpose_columns(const T* source_data, std::size_t head_count, V* destination) {
    V square[square_size];
#pragma GCC unroll 16
    for (std::size_t row = 0; row < square_size; ++row) {
      square[row] =
          gather_chunks<vector_bytes>(source_data + row * head_count, square_size * head_count);
    }
#pragma GCC unroll 4
    for (std::size_t stage = 1; stage < square_size; stage *= 2) {
      V interleaved[square_size];
#pragma GCC unroll 8
      for (std::size_t row = 0; row < square_size / 2; ++row) {
        constexpr std::make_index_sequence<lanes<T>> lane_indices;
        interleaved[2 * row] =
            interleave_items<0>(square[row], square[row + square_size / 2], lane_indices);
        interleaved[2 * row + 1] = interleave_items<square_size / 2>(
            square[row], square[row + square_size / 2], lane_indices);
      }
#pragma GCC unroll 16
      for (std::size_t row = 0; row < square_size; ++row) square[row] = interleaved[row];
    }
#pragma GCC unroll 16
    for (std::size_t row = 0; row < square_size; ++row) destination[row] = square[row];
  }

  /// Concatenates chunks of 16 bytes that are `stride` items apart.
  template <std::size_t bytes>
  static Vector<T, bytes> gather_chunks(const T* source_data, std::size_t stride) {
    if constexpr (bytes == 16) {
      return load<Vector<T, 16>>(source_data);
    } else {
      const auto low = gather_chunks<bytes / 2>(source_data, stride);
      const auto high = gather_chunks<bytes / 2>(source_data + bytes / 32 * stride, stride);
      return [&]<std::size_t... lane>(std::index_sequence<lane...>) {
        return __builtin_shufflevector(low, high, lane...);
      }(std::make_index_sequence<bytes / sizeof(T)>{});
    }
  }

  /// Within each 16 bytes, alternates the items of `a` and `b` from `offset` on.
  template <std::size_t offset, std::size_t... lane>
  static V interleave_items(V a, V b, std::index_sequence<lane...>) {
    return __builtin_shufflevector(a, b,
                                   (lane % 2 * lanes<T> + lane / square_size * square_size +
                                    offset + lane % square_size / 2)...);
  }

  const Votes& source_;
  Label max_label_;
  decltype(&narrow_votes<T, T>) narrow_votes_;
  std::vector<V> votes_;
  std::vector<T> row_major_votes_;
};

}  // namespace tempreg::TEMPREG_ISA
