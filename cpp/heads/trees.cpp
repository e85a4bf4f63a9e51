#include "heads/trees.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

namespace tempreg {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr std::int32_t leaf_test = -1;
constexpr std::size_t max_input_count = 1 << 20;
constexpr std::size_t max_category_width = 16;
constexpr std::size_t max_label_count = std::numeric_limits<std::int16_t>::max();

void check_arrays(bool is_valid) {
  if (!is_valid) throw std::invalid_argument("These arrays do not describe decision trees.");
}

template <class T>
std::vector<T> copy_to_vector(std::span<const T> items) {
  return {items.begin(), items.end()};
}

/// Returns the stride between a block's columns. A power of two would map them all to the same
/// cache sets.
std::size_t compute_stride(std::size_t rows) { return rows + rows / 16; }

/// Returns the index of `key` in the non-empty `sorted_keys`, if present. Unlike
/// `std::lower_bound`, it is branchless, which avoids mispredictions.
std::size_t find_key_index(std::span<const std::uint64_t> sorted_keys, std::uint64_t key) {
  std::size_t first = 0;
  for (std::size_t size = sorted_keys.size(); size > 1; size -= size / 2) {
    first += sorted_keys[first + size / 2] <= key ? size / 2 : 0;
  }
  return first;
}

/// Calls `visit(head, row, scores, stride)` for each head and row. The labels' scores are `stride`
/// apart.
template <class Visit>
void for_each_score(std::span<const Trees* const> heads, const TableRows& rows,
                    const ParallelOptions& options, Visit visit) {
  for (const Trees* head : heads) {
    if (!head->has_columns(rows))
      throw std::invalid_argument("The column counts of numbers and keys differ from the head's.");
  }
  const std::size_t block_count = (rows.row_count + tree_block_rows - 1) / tree_block_rows;
  parallel_for(block_count, options, [&](std::size_t index, const Checkpoint& checkpoint) {
    const std::size_t first = index * tree_block_rows;
    const TableRows block = rows.get_block(first);
    for (std::size_t head = 0; head < heads.size(); ++head) {
      checkpoint();
      const std::vector<double> scores = heads[head]->compute_scores(block);
      for (std::size_t row = 0; row < block.row_count; ++row) {
        visit(head, first + row, &scores[row], block.row_count);
      }
    }
  });
}

}  // namespace

TableRows TableRows::get_block(std::size_t first) const {
  return {std::min(tree_block_rows, row_count - first), number_column_count, category_column_count,
          numbers + first * number_column_count, keys + first * category_column_count};
}

Trees::Trees(const StoredTrees& stored)
    : number_column_count_(stored.number_column_count),
      category_column_count_(stored.category_column_count),
      category_width_(stored.category_width),
      input_count_(number_column_count_ + category_column_count_ * category_width_),
      categories_(copy_to_vector(stored.categories)),
      category_inputs_(copy_to_vector(stored.category_inputs)),
      bias_(copy_to_vector(stored.bias)) {
  check_arrays(category_width_ <= max_category_width && input_count_ >= 1 &&
               input_count_ <= max_input_count);
  check_arrays(category_inputs_.size() == categories_.size() * category_width_);
  check_arrays(label_count() >= 1 && label_count() <= max_label_count);
  check_arrays(std::ranges::all_of(bias_, [](float bias) { return std::isfinite(bias); }));

  const std::size_t node_count = stored.tests.size();
  check_arrays(stored.values.size() == node_count && stored.targets.size() == node_count);
  nodes_.reserve(node_count);
  leaves_.reserve(node_count);
  for (const std::int32_t size : stored.tree_sizes) {
    check_arrays(size >= 1 && nodes_.size() + size <= node_count);
    add_tree(stored, size);
  }
  check_arrays(nodes_.size() == node_count);
}

void Trees::add_tree(const StoredTrees& stored, std::size_t size) {
  const std::size_t start = nodes_.size();
  for (std::uint32_t index = 0; index < size; ++index) {
    const std::int32_t test = stored.tests[start + index];
    const std::uint32_t target = stored.targets[start + index];
    const float value = stored.values[start + index];
    if (test == leaf_test) {
      check_arrays(target < label_count() && std::isfinite(value));
      nodes_.push_back({0, infinity, index});
    } else {
      const std::uint32_t input = static_cast<std::uint32_t>(test) / 2;
      check_arrays(input < input_count_ && target > index && target + 1 < size);
      nodes_.push_back(
          {static_cast<std::uint32_t>(input + test % 2 * input_count_), value, target});
    }
    leaves_.push_back({target, value});
  }
  starts_.push_back(nodes_.size());
}

bool Trees::has_columns(const TableRows& rows) const {
  return rows.number_column_count == number_column_count_ &&
         rows.category_column_count == category_column_count_;
}

std::vector<double> Trees::compute_scores(const TableRows& rows) const {
  const std::size_t stride = compute_stride(rows.row_count), copy_size = input_count_ * stride;
  std::vector<float> inputs(2 * copy_size);
  for (std::size_t column = 0; column < number_column_count_; ++column) {
    for (std::size_t row = 0; row < rows.row_count; ++row) {
      inputs[column * stride + row] = rows.numbers[row * number_column_count_ + column];
    }
  }
  look_up_categories(rows, inputs.data() + number_column_count_ * stride);
  // NaN exceeds no threshold. Splits that send missing values right read this second copy.
  std::transform(inputs.begin(), inputs.begin() + copy_size, inputs.begin() + copy_size,
                 [](float input) { return std::isnan(input) ? infinity : input; });

  std::vector<double> scores(label_count() * rows.row_count);
  for (std::size_t label = 0; label < label_count(); ++label) {
    std::fill_n(&scores[label * rows.row_count], rows.row_count, bias_[label]);
  }
  const auto find_tree_leaves = dispatch([]<Isa isa>() { return &find_leaves<isa>; });
  std::uint32_t leaf_indices[tree_block_rows];
  for (std::size_t tree = 0; tree + 1 < starts_.size(); ++tree) {
    const std::size_t start = starts_[tree], size = starts_[tree + 1] - start;
    find_tree_leaves({&nodes_[start], size}, inputs.data(), stride, {leaf_indices, rows.row_count});
    const Leaf* leaves = &leaves_[start];
    for (std::size_t row = 0; row < rows.row_count; ++row) {
      scores[leaves[leaf_indices[row]].label * rows.row_count + row] +=
          leaves[leaf_indices[row]].value;
    }
  }
  return scores;
}

void Trees::look_up_categories(const TableRows& rows, float* inputs) const {
  if (categories_.empty()) return;
  const std::size_t stride = compute_stride(rows.row_count);
  for (std::size_t row = 0; row < rows.row_count; ++row) {
    for (std::size_t column = 0; column < category_column_count_; ++column) {
      const std::uint64_t key = rows.keys[row * category_column_count_ + column];
      const std::size_t key_index = find_key_index(categories_, key);
      if (categories_[key_index] != key) continue;
      for (std::size_t part = 0; part < category_width_; ++part) {
        inputs[(column * category_width_ + part) * stride + row] =
            category_inputs_[key_index * category_width_ + part];
      }
    }
  }
}

void compute_tree_scores(const Trees& head, const TableRows& rows, std::span<double> scores,
                         const ParallelOptions& options) {
  const Trees* const heads[] = {&head};
  for_each_score(heads, rows, options, [&](auto, auto row, const double* row_scores, auto stride) {
    for (std::size_t label = 0; label < head.label_count(); ++label) {
      scores[row * head.label_count() + label] = row_scores[label * stride];
    }
  });
}

void compute_tree_votes(std::span<const Trees* const> heads, const TableRows& rows,
                        std::span<std::int16_t> votes, const ParallelOptions& options) {
  for_each_score(heads, rows, options,
                 [&](auto head, auto row, const double* row_scores, auto stride) {
                   std::size_t best_label = 0;
                   for (std::size_t label = 1; label < heads[head]->label_count(); ++label) {
                     if (row_scores[label * stride] > row_scores[best_label * stride])
                       best_label = label;
                   }
                   votes[row * heads.size() + head] = static_cast<std::int16_t>(best_label);
                 });
}

void compute_tree_probabilities(std::span<const Trees* const> heads, const TableRows& rows,
                                std::span<double> scores, const ParallelOptions& options) {
  for_each_score(heads, rows, options,
                 [&](auto head, auto row, const double* row_scores, auto stride) {
                   const double log_odds =
                       row_scores[(heads[head]->label_count() - 1) * stride] - row_scores[0];
                   scores[row * heads.size() + head] = 1 / (1 + std::exp(-log_odds));
                 });
}

}  // namespace tempreg
