// A non-owning view of a two-dimensional array.
#pragma once

#include <cstddef>

namespace tempreg {

/// Strides are in bytes, with any alignment. A stride of 0 broadcasts one item.
struct Matrix {
  const std::byte* data;
  std::size_t row_count, column_count;
  std::ptrdiff_t row_stride, column_stride;
  std::size_t item_size;

  const std::byte* get_address(std::size_t row, std::size_t column) const {
    return data + static_cast<std::ptrdiff_t>(row) * row_stride +
           static_cast<std::ptrdiff_t>(column) * column_stride;
  }
};

/// The half-open range [begin, end).
struct RowRange {
  std::size_t begin, end;
};

}  // namespace tempreg
