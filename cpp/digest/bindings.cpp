// The Python bindings of the row digests.
#include <vector>

#include "digest/digests.h"
#include "shared/bindings.h"

namespace tempreg {
namespace {

void write_digests(const std::vector<std::string_view>& messages, py::array digests) {
  const auto output = as_output<std::uint8_t>(digests, messages.size() * digest_bytes);
  const GilRelease gil_release;
  dispatch(
      [&]<Isa isa>() { digest_messages<isa>(messages, std::as_writable_bytes(output).data()); });
}

/// `texts` is a tuple so that its strings stay alive while the GIL is released.
void bind_digest_texts(py::tuple texts, py::array digests) {
  std::vector<std::string_view> messages;
  messages.reserve(texts.size());
  for (const py::handle text : texts) {
    py::ssize_t size = 0;
    const char* bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
    if (!bytes) throw py::error_already_set();
    messages.emplace_back(bytes, size);
  }
  write_digests(messages, digests);
}

void bind_digest_rows(DenseArray<std::uint8_t> rows, py::array digests) {
  require(rows.ndim() == 2, "rows must have ndim=2.");
  const char* bytes = reinterpret_cast<const char*>(rows.data());
  const std::size_t row_bytes = rows.shape(1);
  std::vector<std::string_view> messages(rows.shape(0));
  for (std::size_t row = 0; row < messages.size(); ++row)
    messages[row] = {bytes + row * row_bytes, row_bytes};
  write_digests(messages, digests);
}

}  // namespace

void define_digest(py::module_& module) {
  module.def("digest_texts", bind_digest_texts);
  module.def("digest_rows", bind_digest_rows);
}

}  // namespace tempreg
