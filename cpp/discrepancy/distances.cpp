#include "discrepancy/distances.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <iomanip>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "certify/filter.h"

namespace tempreg {
namespace {

// A tile and its transpose fit in the L1 cache, where strided reads are fast.
constexpr std::size_t tile_size = 64;
// A matrix of up to this many rows is one task, and so starts no thread.
constexpr std::size_t rows_per_task = 512;

/// Rows `top` up to `bottom`, and columns `left` up to `right`.
struct Tile {
  std::size_t top, bottom, left, right;
};

template <class Real>
struct TypedMatrix {
  Matrix matrix;

  Real operator()(std::size_t row, std::size_t column) const {
    Real value;
    std::memcpy(&value, matrix.get_address(row, column), sizeof value);
    return value;
  }
};

template <class Callback>
void visit_typed(const Matrix& matrix, Callback callback) {
  matrix.item_size == sizeof(double) ? callback(TypedMatrix<double>{matrix})
                                     : callback(TypedMatrix<float>{matrix});
}

/// Calls `visit(i, j)` for the tile's entries above the diagonal.
template <class Visit>
void for_each_pair(Tile tile, Visit visit) {
  for (std::size_t i = tile.top; i < tile.bottom; ++i) {
    for (std::size_t j = std::max(tile.left, i + 1); j < tile.right; ++j) visit(i, j);
  }
}

[[noreturn]] void throw_invalid_pair(const char* name, std::size_t i, std::size_t j, double value,
                                     double mirrored_value) {
  if (std::isnan(mirrored_value) && !std::isnan(value))
    throw_invalid_pair(name, j, i, mirrored_value, value);
  std::ostringstream message;
  message << std::setprecision(17) << "The " << name << " at [" << i << ", " << j << "] is ";
  if (std::isnan(value)) {
    message << "NaN. Give a number; a distance that cannot be measured is inf.";
  } else {
    message << value << ", but " << mirrored_value << " at [" << j << ", " << i
            << "]. Give a symmetric matrix.";
  }
  throw std::invalid_argument(message.str());
}

void check_symmetry(const Matrix& matrix, const char* name, Tile tile) {
  // For a broadcast scalar, checking one pair is enough.
  if (matrix.row_stride == 0 && matrix.column_stride == 0) {
    tile.bottom = tile.top + 1;
    tile.right = std::min(tile.right, tile.left + 2);
  }
  visit_typed(matrix, [&](auto get_entry) {
    for_each_pair(tile, [&](std::size_t i, std::size_t j) {
      if (get_entry(i, j) != get_entry(j, i))
        throw_invalid_pair(name, i, j, get_entry(i, j), get_entry(j, i));
    });
  });
}

/// One task's rows of a matrix with `size` columns.
struct Band {
  std::size_t top, bottom, size;
  const Checkpoint& checkpoint;
};

template <class Kernel>
void for_each_band(std::size_t size, const ParallelOptions& options, Kernel kernel) {
  const std::size_t task_count = (size + rows_per_task - 1) / rows_per_task;
  parallel_for(task_count, options, [&](std::size_t task, const Checkpoint& checkpoint) {
    kernel(
        Band{task * rows_per_task, std::min(size, (task + 1) * rows_per_task), size, checkpoint});
  });
}

/// Calls `visit(tile)` for the tiles of a band that reach above the diagonal.
template <class Visit>
void for_each_tile(Band band, Visit visit) {
  for (std::size_t j = band.top; j < band.size; j += tile_size) {
    band.checkpoint();
    for (std::size_t i = band.top; i < band.bottom && i <= j; i += tile_size) {
      visit(Tile{i, std::min(band.bottom, i + tile_size), j, std::min(band.size, j + tile_size)});
    }
  }
}

/// Checks a band, and calls `visit(i, j, near)` for each of its pairs with `i < j`.
template <class Visit>
void compare_band(const Matrix& distances, const Matrix& thresholds, Band band, Visit visit) {
  for_each_tile(band, [&](Tile tile) {
    check_symmetry(distances, "distance", tile);
    check_symmetry(thresholds, "threshold", tile);
    visit_typed(distances, [&](auto distance) {
      visit_typed(thresholds, [&](auto threshold) {
        for_each_pair(tile, [&](std::size_t i, std::size_t j) {
          visit(i, j, distance(i, j) < threshold(i, j));
        });
      });
    });
  });
}

}  // namespace

void mark_near(const Matrix& distances, const Matrix& thresholds, std::span<bool> near,
               const ParallelOptions& options) {
  const std::size_t size = distances.row_count;
  for (std::size_t i = 0; i < size; ++i) near[i * size + i] = false;
  for_each_band(size, options, [&](Band band) {
    compare_band(distances, thresholds, band, [=](std::size_t i, std::size_t j, bool is_near) {
      near[i * size + j] = near[j * size + i] = is_near;
    });
  });
}

void mark_trusted(const Matrix& distances, const Matrix& thresholds, std::span<bool> trusted,
                  const ParallelOptions& options) {
  const std::size_t size = distances.row_count;
  std::vector<std::size_t> near_counts(size);
  std::mutex counts_mutex;
  for_each_band(size, options, [&](Band band) {
    std::vector<std::uint32_t> row_counts(size), column_counts(size);
    compare_band(distances, thresholds, band, [&](std::size_t i, std::size_t j, bool is_near) {
      row_counts[i] += is_near;
      column_counts[j] += is_near;
    });
    const std::lock_guard lock(counts_mutex);
    for (std::size_t i = 0; i < size; ++i) near_counts[i] += row_counts[i] + column_counts[i];
  });
  for (std::size_t i = 0; i < size; ++i) trusted[i] = near_counts[i] >= compute_quorum(size);
}

void score_sources(const Matrix& distances, std::span<double> scores,
                   const ParallelOptions& options) {
  const std::size_t size = distances.row_count;
  // Validate the whole matrix first, because NaN cannot be ordered.
  for_each_band(size, options, [&](Band band) {
    for_each_tile(band, [&](Tile tile) { check_symmetry(distances, "distance", tile); });
  });
  for_each_band(size, options, [&](Band band) {
    std::vector<double> row(size);
    for (std::size_t i = band.top; i < band.bottom; ++i) {
      band.checkpoint();
      visit_typed(distances, [&](auto get_entry) {
        for (std::size_t j = 0; j < size; ++j) row[j] = get_entry(i, j);
      });
      row[i] = size == 1 ? 0 : -HUGE_VAL;
      std::ranges::nth_element(row, row.begin() + compute_quorum(size));
      scores[i] = row[compute_quorum(size)];
    }
  });
}

}  // namespace tempreg
