// Helpers for the bindings: NumPy arrays as spans, and the release of the GIL. The Python callers
// validate users' arguments; the checks here only ensure memory safety.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <span>
#include <string>

#include "shared/matrix.h"
#include "shared/parallel.h"

namespace py = pybind11;

namespace tempreg {

template <class T>
using DenseArray = py::array_t<T, py::array::c_style | py::array::forcecast>;

inline void require(bool condition, const char* message) {
  if (!condition) throw py::type_error(message);
}

template <class T>
std::span<const T> as_span(const DenseArray<T>& array) {
  return {array.data(), static_cast<std::size_t>(array.size())};
}

inline Matrix as_matrix(const std::string& name, const py::array& array) {
  if (array.ndim() != 2) {
    throw py::type_error(name + " must have ndim=2, got ndim=" + std::to_string(array.ndim()) +
                         ".");
  }
  return {.data = static_cast<const std::byte*>(array.data()),
          .row_count = static_cast<std::size_t>(array.shape(0)),
          .column_count = static_cast<std::size_t>(array.shape(1)),
          .row_stride = array.strides(0),
          .column_stride = array.strides(1),
          .item_size = static_cast<std::size_t>(array.itemsize())};
}

/// Returns the items of `array`, which a kernel overwrites.
template <class T>
std::span<T> as_output(py::array array, std::size_t size) {
  require(py::isinstance<DenseArray<T>>(array),
          "An output must be C-contiguous and have the kernel's dtype.");
  if (static_cast<std::size_t>(array.size()) != size) {
    throw py::type_error("An output must have size=" + std::to_string(size) +
                         ", got size=" + std::to_string(array.size()) + ".");
  }
  return {static_cast<T*>(array.mutable_data()), size};
}

/// Releases the GIL for its lifetime. It stores the thread state, which pybind11's guard would look
/// up again, possibly after the interpreter has exited.
class GilRelease {
 public:
  GilRelease() : state_(PyEval_SaveThread()) {}
  GilRelease(const GilRelease&) = delete;
  ~GilRelease() { PyEval_RestoreThread(state_); }

  /// Returns options whose `poll` reacquires the GIL to check for signals, such as SIGINT.
  ParallelOptions create_options(std::size_t thread_count) const {
    return {thread_count, [this] {
              PyEval_RestoreThread(state_);
              const ReleaseOnExit release_on_exit;
              if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
            }};
  }

 private:
  struct ReleaseOnExit {
    ~ReleaseOnExit() { PyEval_SaveThread(); }
  };

  PyThreadState* state_;
};

}  // namespace tempreg
