// Sorts every lane of a list of vectors with a bitonic network, in O(size log^2 size) steps.
//
// Loads and stores cost more than comparisons, so each pass makes several stages of the network in
// registers: those within a *tile* of eight vectors, or two of those between tiles.
#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "shared/simd/vector.h"

namespace tempreg::TEMPREG_ISA {
namespace network {

inline constexpr std::size_t tile_size = 8;

template <std::size_t count>
using Pairs = std::array<std::array<std::size_t, 2>, count>;

// clang-format off
inline constexpr Pairs<19> tile_sort_pairs{{
    {0, 1}, {2, 3}, {4, 5}, {6, 7},  {0, 2}, {1, 3}, {4, 6}, {5, 7},  {1, 2}, {5, 6},
    {0, 4}, {1, 5}, {2, 6}, {3, 7},  {2, 4}, {3, 5},  {1, 2}, {3, 4}, {5, 6}}};
inline constexpr Pairs<12> tile_merge_pairs{{
    {0, 4}, {1, 5}, {2, 6}, {3, 7},  {0, 2}, {1, 3}, {4, 6}, {5, 7},
    {0, 1}, {2, 3}, {4, 5}, {6, 7}}};
// clang-format on
inline constexpr Pairs<1> one_stage{{{0, 1}}};
inline constexpr Pairs<4> two_stages{{{0, 2}, {1, 3}, {0, 1}, {2, 3}}};
inline constexpr Pairs<4> two_mirrored_stages{{{0, 3}, {1, 2}, {0, 1}, {2, 3}}};

/// Applies the comparators `pairs` to the `count` vectors `get_item(0)`, `get_item(1)` and so on.
template <const auto& pairs, std::size_t count, class Accessor>
[[gnu::always_inline]] inline void sort_pairs(Accessor get_item) {
  std::remove_reference_t<decltype(get_item(0))> values[count];
#pragma GCC unroll 8
  for (std::size_t index = 0; index < count; ++index) values[index] = get_item(index);
#pragma GCC unroll 19
  for (std::size_t pair = 0; pair < pairs.size(); ++pair) {
    const auto first = values[pairs[pair][0]], second = values[pairs[pair][1]];
    values[pairs[pair][0]] = first < second ? first : second;
    values[pairs[pair][1]] = second < first ? first : second;
  }
#pragma GCC unroll 8
  for (std::size_t index = 0; index < count; ++index) get_item(index) = values[index];
}

template <const auto& pairs, class V>
void sort_within_tiles(V* values, std::size_t begin, std::size_t end) {
  for (V* first = values + begin * tile_size; first < values + end * tile_size; first += tile_size)
    sort_pairs<pairs, tile_size>([=](std::size_t index) -> V& { return first[index]; });
}

/// Applies `pairs` to the vectors at equal offsets in `tiles`. If `is_mirrored`, the second half of
/// the tiles is read in reverse.
template <const auto& pairs, bool is_mirrored, class V, std::size_t count>
[[gnu::always_inline]] inline void sort_between_tiles(V* const (&tiles)[count]) {
  for (std::size_t offset = 0; offset < tile_size; ++offset) {
    sort_pairs<pairs, count>([&](std::size_t index) -> V& {
      return tiles[index][is_mirrored && index >= count / 2 ? tile_size - 1 - offset : offset];
    });
  }
}

/// Merges the sorted halves of the `width` tiles at `values`, of which only `count` exist. The tile
/// `padding` replaces the others.
template <class V>
void merge_tiles(V* values, std::size_t width, std::size_t count, V* padding) {
  const auto get_tile = [=](std::size_t index) {
    return index < count ? values + index * tile_size : padding;
  };
  if (width == 2) sort_between_tiles<one_stage, true>({get_tile(0), get_tile(1)});
  for (std::size_t low = 0, gap = width / 4; low < gap; ++low) {
    const std::size_t high = width - 1 - low;
    sort_between_tiles<two_mirrored_stages, true>(
        {get_tile(low), get_tile(low + gap), get_tile(high - gap), get_tile(high)});
  }
  std::size_t span_length = width / 4;  // The tiles are in order, except within spans this long.
  for (; span_length >= 4; span_length /= 4) {
    for (std::size_t start = 0, gap = span_length / 4; start < count; start += span_length) {
      for (std::size_t low = start; low < start + gap && low + gap < count; ++low)
        sort_between_tiles<two_stages, false>(
            {get_tile(low), get_tile(low + gap), get_tile(low + 2 * gap), get_tile(low + 3 * gap)});
    }
  }
  for (std::size_t low = 0; span_length == 2 && low + 1 < count; low += 2)
    sort_between_tiles<one_stage, false>({get_tile(low), get_tile(low + 1)});
  sort_within_tiles<tile_merge_pairs>(values, 0, count);
}

}  // namespace network

/// Returns the buffer capacity, in vectors, that `sort_lanes` needs for `size` vectors.
constexpr std::size_t get_sort_capacity(std::size_t size) {
  return ((size + network::tile_size - 1) / network::tile_size + 1) * network::tile_size;
}

/// Sorts ascending, and pads `values` to its capacity with the largest `T`. NaN is not allowed.
template <class T>
[[gnu::noinline]] void sort_lanes(Vector<T>* values, std::size_t size) {
  using namespace network;
  using Limits = std::numeric_limits<T>;
  const std::size_t capacity = get_sort_capacity(size), tile_count = capacity / tile_size - 1;
  const Vector<T> padding = splat<T>(Limits::has_infinity ? Limits::infinity() : Limits::max());
  for (std::size_t index = size; index < capacity; ++index) values[index] = padding;
  sort_within_tiles<tile_sort_pairs>(values, 0, tile_count);
  for (std::size_t width = 2; width / 2 < tile_count; width *= 2) {
    for (std::size_t start = 0; start + width / 2 < tile_count; start += width)
      merge_tiles(values + start * tile_size, width, std::min(width, tile_count - start),
                  values + tile_count * tile_size);
  }
}

}  // namespace tempreg::TEMPREG_ISA
