// The Python bindings of the kernels that score heads.
#include "shared/bindings.h"
#include "heads/argmax.h"
#include "heads/scores.h"
#include "heads/trees.h"

namespace tempreg {
namespace {

template <class T>
void compute_typed_argmax(DenseArray<std::int32_t> label_counts, DenseArray<double> max_norms,
                          DenseArray<T> weights, DenseArray<T> inputs, DenseArray<T> products,
                          DenseArray<T> offsets, py::array votes) {
  const std::size_t row_count = inputs.shape(0), width = inputs.shape(1);
  const LinearProducts<T> batch{
      row_count,        width,           as_span(label_counts), as_span(max_norms),
      as_span(weights), as_span(inputs), as_span(products),     as_span(offsets)};
  const std::span<std::int16_t> output = as_output<std::int16_t>(votes, votes.size());
  const GilRelease gil_release;
  compute_argmax(batch, output);
}

void bind_compute_argmax(py::array label_counts, py::array max_norms, py::array weights,
                         py::array inputs, py::array products, py::array offsets, py::array votes) {
  require(products.itemsize() == weights.itemsize(),
          "products and weights must have the same dtype.");
  if (weights.itemsize() == sizeof(float)) {
    return compute_typed_argmax<float>(label_counts, max_norms, weights, inputs, products, offsets,
                                       votes);
  }
  compute_typed_argmax<double>(label_counts, max_norms, weights, inputs, products, offsets, votes);
}

template <class T>
void compute_typed_probabilities(DenseArray<T> inputs, DenseArray<double> weights,
                                 py::array log_odds) {
  require(inputs.ndim() == 2 && weights.ndim() == 2 && inputs.shape(1) == weights.shape(0),
          "inputs must have shape (rows, width), and weights (width, heads).");
  require(inputs.shape(1) >= 1, "inputs must have at least one column.");
  const std::span<double> output = as_output<double>(log_odds, inputs.shape(0) * weights.shape(1));
  const std::size_t width = inputs.shape(1);
  const GilRelease gil_release;
  compute_linear_probabilities(as_span(inputs), as_span(weights), width, output);
}

void bind_linear_probabilities(py::array inputs, DenseArray<double> weights, py::array log_odds) {
  if (inputs.itemsize() == sizeof(float))
    return compute_typed_probabilities<float>(inputs, weights, log_odds);
  compute_typed_probabilities<double>(inputs, weights, log_odds);
}

Trees create_trees(DenseArray<std::uint32_t> columns, DenseArray<std::uint64_t> categories,
                   DenseArray<float> category_inputs, DenseArray<std::int32_t> tree_sizes,
                   DenseArray<std::int32_t> tests, DenseArray<float> values,
                   DenseArray<std::uint16_t> targets, DenseArray<float> bias) {
  require(columns.ndim() == 1 && columns.size() == 2 && category_inputs.ndim() == 2,
          "columns must have shape (2,), and category_inputs ndim=2.");
  return Trees({columns.at(0), columns.at(1), static_cast<std::size_t>(category_inputs.shape(1)),
                as_span(categories), as_span(category_inputs), as_span(tree_sizes), as_span(tests),
                as_span(values), as_span(targets), as_span(bias)});
}

TableRows as_table_rows(const DenseArray<float>& numbers, const DenseArray<std::uint64_t>& keys) {
  require(numbers.ndim() == 2 && keys.ndim() == 2 && numbers.shape(0) == keys.shape(0),
          "numbers and keys must have ndim=2 and the same number of rows.");
  const std::size_t row_count = numbers.shape(0), number_count = numbers.shape(1),
                    key_count = keys.shape(1);
  return {row_count, number_count, key_count, numbers.data(), keys.data()};
}

void bind_tree_scores(const Trees& head, DenseArray<float> numbers, DenseArray<std::uint64_t> keys,
                      py::array scores, std::size_t thread_count) {
  const TableRows rows = as_table_rows(numbers, keys);
  const std::span<double> output = as_output<double>(scores, rows.row_count * head.label_count());
  const GilRelease gil_release;
  compute_tree_scores(head, rows, output, gil_release.create_options(thread_count));
}

/// Binds a kernel whose output has type `T` and shape (rows, heads).
template <class T, auto kernel>
void bind_stacked_trees(std::vector<const Trees*> heads, DenseArray<float> numbers,
                        DenseArray<std::uint64_t> keys, py::array outputs,
                        std::size_t thread_count) {
  for (const Trees* head : heads) require(head != nullptr, "heads must not contain None.");
  const TableRows rows = as_table_rows(numbers, keys);
  const std::span<T> output = as_output<T>(outputs, rows.row_count * heads.size());
  const GilRelease gil_release;
  kernel(heads, rows, output, gil_release.create_options(thread_count));
}

}  // namespace

void define_heads(py::module_& module) {
  module.def("compute_argmax", bind_compute_argmax);
  module.def("compute_linear_probabilities", bind_linear_probabilities);
  py::class_<Trees>(module, "Trees").def(py::init(&create_trees));
  module.def("compute_tree_scores", bind_tree_scores);
  module.def("compute_tree_votes", bind_stacked_trees<std::int16_t, compute_tree_votes>);
  module.def("compute_tree_probabilities", bind_stacked_trees<double, compute_tree_probabilities>);
}

}  // namespace tempreg
