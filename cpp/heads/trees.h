// Heads that are sums of decision trees. tempreg/heads/trees/head.py documents the arrays.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "shared/dispatch.h"
#include "shared/parallel.h"

namespace tempreg {

/// Rows are scored in blocks of at most this many, so that a tree is reused while it is cached.
inline constexpr std::size_t tree_block_rows = 1024;

/// A row continues to node `left`, or to `left + 1` if its input exceeds `threshold`. Children
/// follow their parent. A leaf has its own index as `left`, and an infinite threshold.
struct Node {
  std::uint32_t input;
  float threshold;
  std::uint32_t left;
};

/// Fills `leaf_indices`, of shape (rows,). `inputs` has shape (inputs, stride), with one row of the
/// table in each column.
template <Isa>
void find_leaves(std::span<const Node> tree, const float* inputs, std::size_t stride,
                 std::span<std::uint32_t> leaf_indices);

/// A head's stored arrays. They are untrusted input.
struct StoredTrees {
  std::uint32_t number_column_count;
  std::uint32_t category_column_count;
  /// The number of inputs for each categorical column.
  std::size_t category_width;
  /// Shape (categories,): sorted keys.
  std::span<const std::uint64_t> categories;
  /// Shape (categories, category_width).
  std::span<const float> category_inputs;
  std::span<const std::int32_t> tree_sizes;  ///< Shape (trees,).
  std::span<const std::int32_t> tests;       ///< Shape (nodes,).
  std::span<const float> values;             ///< Shape (nodes,).
  std::span<const std::uint16_t> targets;    ///< Shape (nodes,).
  std::span<const float> bias;               ///< Shape (labels,).
};

/// The rows to score: numeric values and category keys.
struct TableRows {
  std::size_t row_count;
  std::size_t number_column_count;
  std::size_t category_column_count;
  const float* numbers;       ///< Shape (row_count, number_column_count).
  const std::uint64_t* keys;  ///< Shape (row_count, category_column_count).

  /// Returns up to `tree_block_rows` rows, starting at row `first`.
  TableRows get_block(std::size_t first) const;
};

/// A validated copy of one head. A row's scores are bitwise equal in any batch, on any processor.
class Trees {
 public:
  /// Throws `std::invalid_argument` unless every index is in range and every path ends.
  explicit Trees(const StoredTrees& stored);

  std::size_t label_count() const { return bias_.size(); }
  bool has_columns(const TableRows& rows) const;

  /// Returns the scores of one block, of shape (labels, rows). Linear in the nodes visited.
  std::vector<double> compute_scores(const TableRows& rows) const;

 private:
  struct Leaf {
    std::uint32_t label;
    float value;
  };

  void add_tree(const StoredTrees& stored, std::size_t size);
  void look_up_categories(const TableRows& rows, float* inputs) const;

  std::size_t number_column_count_, category_column_count_, category_width_, input_count_;
  std::vector<std::uint64_t> categories_;
  std::vector<float> category_inputs_, bias_;
  /// The index of each tree's first node, followed by the number of nodes.
  std::vector<std::size_t> starts_{0};
  std::vector<Node> nodes_;
  /// For each node, its label and value if it is a leaf.
  std::vector<Leaf> leaves_;
};

// Each of these throws `std::invalid_argument` if the column counts of `rows` and a head differ.

/// Fills `scores`, of shape (rows, labels).
void compute_tree_scores(const Trees& head, const TableRows& rows, std::span<double> scores,
                         const ParallelOptions& options);

/// Fills `votes`, of shape (rows, heads), with each head's argmax label. A tie goes to the first.
void compute_tree_votes(std::span<const Trees* const> heads, const TableRows& rows,
                        std::span<std::int16_t> votes, const ParallelOptions& options);

/// Fills `scores`, of shape (rows, heads), with the logistic function of the last label's score
/// minus the first label's.
void compute_tree_probabilities(std::span<const Trees* const> heads, const TableRows& rows,
                                std::span<double> scores, const ParallelOptions& options);

}  // namespace tempreg
