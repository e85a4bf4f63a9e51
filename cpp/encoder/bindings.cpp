// The Python bindings of the text encoder's kernels.
#include "shared/bindings.h"
#include "encoder/integer_linear.h"
#include "encoder/layers.h"

namespace tempreg {
namespace {

/// Runs the step that `create_step` builds from `array`, of floats or of the bits of bfloat16.
void run_step_by_dtype(py::array array, auto create_step) {
  const LayerStep step = array.itemsize() == sizeof(float)
                             ? LayerStep(create_step(as_output<float>(array, array.size())))
                             : LayerStep(create_step(as_output<Bfloat16>(array, array.size())));
  const GilRelease gil_release;
  run_layer_step(step);
}

void bind_compute_attention(py::array projected, DenseArray<std::int32_t> lengths,
                            std::size_t head_count, DenseArray<float> bias, py::array attended) {
  const std::size_t width = attended.shape(1);
  require(head_count >= 1 && head_count <= width, "head_count must be in [1, attended.shape[1]].");
  run_step_by_dtype(attended, [&]<class T>(std::span<T> output) {
    const std::span<T> input = as_output<T>(projected, projected.size());
    return Attention<T>{input, as_span(lengths), head_count, width / head_count, as_span(bias),
                        output};
  });
}

void bind_add_and_normalize(py::array states, py::array update, DenseArray<float> scale,
                            DenseArray<float> shift, float epsilon) {
  const std::span<float> sums = as_output<float>(states, states.size());
  run_step_by_dtype(update, [&]<class T>(std::span<T> rounded) {
    return Residual<T>{sums, rounded, as_span(scale), as_span(shift), epsilon};
  });
}

IntegerLinear create_integer_linear(DenseArray<float> weights, DenseArray<float> bias) {
  const GilRelease gil_release;
  return {as_span(weights), as_span(bias)};
}

void bind_apply(const IntegerLinear& layer, DenseArray<float> values, bool use_gelu,
                py::array results) {
  const std::span<float> output = as_output<float>(results, results.size());
  const GilRelease gil_release;
  layer.apply(as_span(values), use_gelu, output);
}

}  // namespace

void define_encoder(py::module_& module) {
  module.attr("WIDTH_UNIT") = width_unit;
  module.def("compute_attention", bind_compute_attention);
  module.def("add_and_normalize", bind_add_and_normalize);
  py::class_<IntegerLinear>(module, "IntegerLinear")
      .def(py::init(&create_integer_linear))
      .def("apply", bind_apply);
}

}  // namespace tempreg
