#include "heads/trees.h"

#include "shared/simd/vector.h"

namespace tempreg::TEMPREG_ISA {
namespace {

/// Up to this many nodes, a vectorised test of every node is faster than following each row's path.
constexpr std::size_t max_scanned_nodes = 16 * lanes<float>;
constexpr std::size_t scan_vector_count = 8;
constexpr std::size_t scan_row_count = scan_vector_count * lanes<float>;
constexpr std::size_t traversal_row_count = 16;

/// Visits the nodes in order, and advances the rows that are at each node.
void scan_nodes(std::span<const Node> tree, const float* inputs, std::size_t stride,
                std::uint32_t* leaf_indices) {
  Vector<std::int32_t> node_indices[scan_vector_count] = {};
  for (std::uint32_t index = 0; index < tree.size(); ++index) {
    const Node node = tree[index];
    if (node.left == index) continue;
    const float* column = inputs + node.input * stride;
    const auto current_node = splat<std::int32_t>(index),
               step = splat<std::int32_t>(node.left - index);
#pragma GCC unroll 16
    for (std::size_t part = 0; part < scan_vector_count; ++part) {
      const auto is_above = load<Vector<float>>(column + part * lanes<float>) > node.threshold;
      node_indices[part] +=
          (node_indices[part] == current_node) & (step - is_above);  // True is -1.
    }
  }
#pragma GCC unroll 16
  for (std::size_t part = 0; part < scan_vector_count; ++part) {
    store(leaf_indices + part * lanes<float>, node_indices[part]);
  }
}

/// Follows the paths of `row_count` rows in lockstep, without branches, so that their loads
/// overlap.
template <std::size_t row_count>
void traverse_paths(const Node* tree, const float* inputs, std::size_t stride,
                    std::uint32_t* leaf_indices) {
  std::uint32_t node_indices[row_count] = {};
  // Every move is to a later node, so the sum stops growing when all rows are in leaves.
  for (std::uint32_t previous_sum = 1, sum = 0; sum != previous_sum;) {
    previous_sum = sum;
    sum = 0;
#pragma GCC unroll 16
    for (std::size_t row = 0; row < row_count; ++row) {
      const Node& node = tree[node_indices[row]];
      node_indices[row] = node.left + (inputs[node.input * stride + row] > node.threshold);
      sum += node_indices[row];
    }
  }
  for (std::size_t row = 0; row < row_count; ++row) leaf_indices[row] = node_indices[row];
}

}  // namespace
}  // namespace tempreg::TEMPREG_ISA

namespace tempreg {

template <>
void find_leaves<TEMPREG_ISA::isa>(std::span<const Node> tree, const float* inputs,
                                   std::size_t stride, std::span<std::uint32_t> leaf_indices) {
  using namespace TEMPREG_ISA;
  std::size_t row = 0;
  for (; tree.size() <= max_scanned_nodes && row + scan_row_count <= leaf_indices.size();
       row += scan_row_count) {
    scan_nodes(tree, inputs + row, stride, &leaf_indices[row]);
  }
  for (; row + traversal_row_count <= leaf_indices.size(); row += traversal_row_count) {
    traverse_paths<traversal_row_count>(tree.data(), inputs + row, stride, &leaf_indices[row]);
  }
  for (; row < leaf_indices.size(); ++row)
    traverse_paths<1>(tree.data(), inputs + row, stride, &leaf_indices[row]);
}

}  // namespace tempreg
