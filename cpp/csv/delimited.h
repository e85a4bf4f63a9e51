// The reader of regular CSV and TSV records: those with the header's number of cells, well-formed
// quotes, and no unquoted carriage return except before the line feed.
// tempreg/io/formats/delimited.py handles all other records.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

namespace tempreg {

/// A column of strings, in the buffers of Arrow's large_string type.
struct TextColumn {
  /// Ends the cell whose bytes have been appended.
  void finish_cell(bool is_valid) {
    const std::size_t row = offsets.size() - 1;
    if (row % 8 == 0) validity.push_back(0);
    validity.back() |= is_valid << row % 8;
    offsets.push_back(bytes.size());
  }

  std::vector<std::uint8_t> validity;
  std::vector<std::int64_t> offsets{0};
  std::string bytes;
};

/// Returns the first byte in [`cursor`, `end`) that satisfies `is_match`, or else `end`. `is_match`
/// must accept both single bytes and vectors of bytes.
template <class Predicate>
[[gnu::always_inline]] inline const char* find_byte(const char* cursor, const char* end,
                                                    Predicate is_match) {
  static_assert(std::endian::native == std::endian::little);
  using Bytes = std::uint8_t __attribute__((vector_size(16)));
  using Words = std::uint64_t __attribute__((vector_size(16)));
  for (Bytes bytes; end - cursor >= 16; cursor += 16) {
    std::memcpy(&bytes, cursor, 16);
    const auto mask = reinterpret_cast<Words>(is_match(bytes));
    if (mask[0]) return cursor + std::countr_zero(mask[0]) / 8;
    if (mask[1]) return cursor + 8 + std::countr_zero(mask[1]) / 8;
  }
  while (cursor < end && !is_match(static_cast<std::uint8_t>(*cursor))) ++cursor;
  return cursor;
}

class RegularRecordReader {
 public:
  /// Stores the cells at `column_indices`, each below `column_count`. `first_line` is the number of
  /// the first line to be read.
  RegularRecordReader(char separator, std::size_t column_count,
                      std::vector<std::size_t> column_indices, std::int64_t first_line);

  /// Consumes records and blank lines from the start of `text`, up to the first record that is
  /// irregular or has no line feed. Returns the number of bytes consumed. Linear in the bytes
  /// scanned.
  ///
  /// A quote after a backslash is ambiguous, so it is regular only if `is_rewritten`.
  std::size_t read(std::string_view text, bool is_rewritten);

  /// The number of the next line.
  std::int64_t line;
  /// One for each of `column_indices`. An empty cell is null.
  std::vector<TextColumn> columns;
  /// The line on which each record starts.
  std::vector<std::int64_t> lines;
  /// For each record, the number of lines inside its quoted cells that have a record's number of
  /// separators, or 0 unless those are the majority.
  std::vector<std::int64_t> embedded_row_counts;

 private:
  struct Cell {
    std::string_view text;
    bool has_quotes;  ///< Quotes in `text` are still doubled.
  };

  /// Fills `cells_` and `line_feeds_`. Returns the record's end, or null if it is not regular.
  const char* split_record(const char* cursor, const char* end, bool is_rewritten);
  void append_record();
  std::int64_t count_embedded_rows() const;

  std::uint8_t separator_;
  std::vector<std::size_t> column_indices_;
  std::vector<Cell> cells_;
  /// The line feeds within the cells.
  std::vector<const char*> line_feeds_;
};

}  // namespace tempreg
