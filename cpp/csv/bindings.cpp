// The Python bindings of the CSV reader.
#include <vector>

#include "csv/delimited.h"
#include "shared/bindings.h"

namespace tempreg {
namespace {

py::bytes copy_to_bytes(const auto& items) {
  return {reinterpret_cast<const char*>(items.data()), items.size() * sizeof items[0]};
}

py::tuple copy_column_buffers(const TextColumn& column) {
  return py::make_tuple(copy_to_bytes(column.validity), copy_to_bytes(column.offsets),
                        copy_to_bytes(column.bytes));
}

std::size_t read_records(RegularRecordReader& reader, py::bytes text, std::size_t start,
                         bool is_rewritten) {
  return start + reader.read(std::string_view(text).substr(start), is_rewritten);
}

py::tuple copy_buffers(const RegularRecordReader& reader) {
  py::list columns;
  for (const TextColumn& column : reader.columns) columns.append(copy_column_buffers(column));
  return py::make_tuple(columns, copy_to_bytes(reader.lines),
                        copy_to_bytes(reader.embedded_row_counts));
}

}  // namespace

void define_csv(py::module_& module) {
  py::class_<RegularRecordReader>(module, "RegularRecordReader")
      .def(py::init<char, std::size_t, std::vector<std::size_t>, std::int64_t>())
      .def_readonly("line", &RegularRecordReader::line)
      .def("read", read_records)
      .def("copy_buffers", copy_buffers);
}

}  // namespace tempreg
