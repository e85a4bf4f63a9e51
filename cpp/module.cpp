// The compiled module. Each family of kernels defines its part in its own bindings.cpp.
#include "shared/bindings.h"
#include "shared/dispatch.h"

namespace tempreg {

void define_certify(py::module_& module);
void define_csv(py::module_& module);
void define_digest(py::module_& module);
void define_discrepancy(py::module_& module);
void define_encoder(py::module_& module);
void define_heads(py::module_& module);

}  // namespace tempreg

PYBIND11_MODULE(_tempreg, module) {
  using namespace tempreg;
  module.def("list_instruction_sets", list_instruction_sets);
  module.def("use_instruction_set", use_instruction_set);
  define_certify(module);
  define_csv(module);
  define_digest(module);
  define_discrepancy(module);
  define_encoder(module);
  define_heads(module);
}
