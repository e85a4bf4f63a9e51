// The Python bindings of the kernels that compare sources.
#include "shared/bindings.h"
#include "discrepancy/distances.h"
#include "discrepancy/hits.h"

namespace tempreg {
namespace {

Matrix as_square(const char* name, const py::array& array, std::size_t size) {
  const Matrix matrix = as_matrix(name, array);
  require(matrix.row_count == size && matrix.column_count == size,
          "distances and thresholds must have shape (sources, sources).");
  require(array.dtype().kind() == 'f' && (matrix.item_size == 4 || matrix.item_size == 8),
          "distances and thresholds must be float32 or float64.");
  return matrix;
}

template <auto kernel, bool is_pairwise>
void bind_mark(py::array distances, py::array thresholds, std::size_t thread_count,
               py::array mask) {
  const std::size_t size = py::len(distances);
  const Matrix distance_matrix = as_square("distances", distances, size),
               threshold_matrix = as_square("thresholds", thresholds, size);
  const std::span<bool> output = as_output<bool>(mask, is_pairwise ? size * size : size);
  const GilRelease gil_release;
  kernel(distance_matrix, threshold_matrix, output, gil_release.create_options(thread_count));
}

void bind_score_sources(py::array distances, std::size_t thread_count, py::array scores) {
  const Matrix distance_matrix = as_square("distances", distances, py::len(distances));
  const std::span<double> output = as_output<double>(scores, distance_matrix.row_count);
  const GilRelease gil_release;
  score_sources(distance_matrix, output, gil_release.create_options(thread_count));
}

void bind_count_hits(DenseArray<float> local_scores, DenseArray<std::int32_t> local_labels,
                     DenseArray<float> other_scores, DenseArray<std::int32_t> other_labels,
                     DenseArray<std::int32_t> label_counts, DenseArray<std::int32_t> truth,
                     DenseArray<std::int32_t> strata, py::array hits) {
  const ScoredRows rows{{as_span(local_scores), as_span(local_labels)},
                        {as_span(other_scores), as_span(other_labels)},
                        as_span(label_counts),
                        as_span(truth),
                        as_span(strata),
                        static_cast<std::size_t>(hits.shape(2))};
  const std::span<std::int32_t> counts = as_output<std::int32_t>(hits, hits.size());
  const GilRelease gil_release;
  count_hits(rows, counts);
}

}  // namespace

void define_discrepancy(py::module_& module) {
  module.def("mark_near", bind_mark<mark_near, true>);
  module.def("mark_trusted", bind_mark<mark_trusted, false>);
  module.def("score_sources", bind_score_sources);
  module.def("count_hits", bind_count_hits);
}

}  // namespace tempreg
