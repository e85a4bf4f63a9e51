// SIMD vectors of the width of the instruction set that is being compiled.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "shared/dispatch.h"

// Each instruction set has a separate namespace, so the linker cannot merge their symbols.
namespace tempreg::TEMPREG_ISA {

inline constexpr Isa isa = Isa::TEMPREG_ISA;
inline constexpr std::size_t vector_bytes = isa == Isa::avx512 ? 64 : isa == Isa::avx2 ? 32 : 16;

// GCC drops the attribute of a bare alias when that is passed to another template.
template <class T, std::size_t bytes>
struct VectorType {
  typedef T type __attribute__((vector_size(bytes)));
};

template <class T, std::size_t bytes = vector_bytes>
using Vector = typename VectorType<T, bytes>::type;

template <class T>
inline constexpr std::size_t lanes = vector_bytes / sizeof(T);

/// Reads a value or a vector from memory of any alignment.
template <class V>
V load(const void* source_data) {
  V value;
  std::memcpy(&value, source_data, sizeof value);
  return value;
}

template <class V>
void store(void* destination, V value) {
  std::memcpy(destination, &value, sizeof value);
}

template <class V>
V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
V max(V a, V b) {
  return a < b ? b : a;
}

/// Returns a vector with `value` in every lane.
template <class T>
Vector<T> splat(auto value) {
  return Vector<T>{} + static_cast<T>(value);
}

/// Returns the sum of the lanes, added in lane order.
inline float reduce_sum(Vector<float> values) {
  float sum = 0;
  for (std::size_t lane = 0; lane < lanes<float>; ++lane) sum += values[lane];
  return sum;
}

/// Adding this to a float leaves the nearest integer in its low bits.
inline constexpr float rounding_bias = 0x1.8p23f;

/// Returns whether any lane of `mask` is nonzero.
template <class V>
bool any(V mask) {
  const auto words = load<Vector<std::uint64_t>>(&mask);
  std::uint64_t bits = 0;
  for (std::size_t word = 0; word < lanes<std::uint64_t>; ++word) bits |= words[word];
  return bits != 0;
}

/// A square matrix of floats, with one vector for each row.
using Square = std::array<Vector<float>, lanes<float>>;

/// Interleaves the upper half of the rows with the lower.
template <std::size_t... i>
Square interleave_rows(const Square& rows, std::index_sequence<i...>) {
  constexpr std::size_t side = lanes<float>, half = side / 2;
  Square interleaved;
  for (std::size_t row = 0; row < half; ++row) {
    const Vector<float> upper = rows[row], lower = rows[row + half];
    interleaved[2 * row] = __builtin_shufflevector(upper, lower, (i / 2 + i % 2 * side)...);
    interleaved[2 * row + 1] =
        __builtin_shufflevector(upper, lower, (half + i / 2 + i % 2 * side)...);
  }
  return interleaved;
}

[[gnu::always_inline]] inline void transpose(Square& square) {
#pragma GCC unroll 4
  for (std::size_t stage = 1; stage < lanes<float>; stage *= 2) {
    square = interleave_rows(square, std::make_index_sequence<lanes<float>>());
  }
}

}  // namespace tempreg::TEMPREG_ISA
