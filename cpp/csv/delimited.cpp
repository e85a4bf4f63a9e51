#include "csv/delimited.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tempreg {

RegularRecordReader::RegularRecordReader(char separator, std::size_t column_count,
                                         std::vector<std::size_t> column_indices,
                                         std::int64_t first_line)
    : line(first_line),
      columns(column_indices.size()),
      separator_(separator),
      column_indices_(std::move(column_indices)),
      cells_(column_count) {
  if (column_count == 0 || std::ranges::any_of(column_indices_, [=](std::size_t index) {
        return index >= column_count;
      })) {
    throw std::invalid_argument("column_count must be positive and exceed all column_indices.");
  }
}

std::size_t RegularRecordReader::read(std::string_view text, bool is_rewritten) {
  for (std::size_t offset = 0;; ++line) {
    const std::size_t first_nonblank = text.find_first_not_of(" \t\r", offset);
    if (first_nonblank == text.npos) return offset;
    if (text[first_nonblank] == '\n') {
      offset = first_nonblank + 1;
      continue;
    }
    const char* const end =
        split_record(text.data() + offset, text.data() + text.size(), is_rewritten);
    if (!end) return offset;
    append_record();
    offset = end - text.data();
  }
}

const char* RegularRecordReader::split_record(const char* cursor, const char* const end,
                                              bool is_rewritten) {
  line_feeds_.clear();
  for (Cell& cell : cells_) {
    if (&cell != cells_.data() && (cursor == end || *cursor++ != separator_)) return nullptr;
    if (cursor == end || *cursor != '"') {
      const char* const start = cursor;
      cursor = find_byte(cursor, end, [separator = separator_](auto byte) {
        return (byte == separator) | (byte == '"') | (byte == '\r') | (byte == '\n');
      });
      cell = {{start, cursor}, false};
      continue;
    }
    const char* const start = ++cursor;
    cell.has_quotes = false;
    for (;; ++cursor) {
      cursor = find_byte(cursor, end,
                         [](auto byte) { return (byte == '"') | (byte == '\n') | (byte == '\\'); });
      if (end - cursor < 2) return nullptr;
      if (*cursor == '\n') {
        line_feeds_.push_back(cursor);
      } else if (*cursor == '\\') {
        if (cursor[1] == '"' && !is_rewritten) return nullptr;
      } else if (cursor[1] == '"') {
        cell.has_quotes = true;
        ++cursor;
      } else {
        break;
      }
    }
    cell.text = {start, cursor++};
  }
  if (cursor < end && *cursor == '\r') ++cursor;
  return cursor < end && *cursor == '\n' ? cursor + 1 : nullptr;
}

void RegularRecordReader::append_record() {
  for (std::size_t index = 0; index < column_indices_.size(); ++index) {
    auto [text, has_quotes] = cells_[column_indices_[index]];
    TextColumn& column = columns[index];
    const bool is_valid = !text.empty();
    for (std::size_t quote; has_quotes && (quote = text.find('"')) != text.npos;) {
      column.bytes += text.substr(0, quote + 1);
      text = text.substr(quote + 2);
    }
    column.bytes += text;
    column.finish_cell(is_valid);
  }
  lines.push_back(line);
  embedded_row_counts.push_back(count_embedded_rows());
  line += line_feeds_.size();
}

std::int64_t RegularRecordReader::count_embedded_rows() const {
  std::size_t row_count = 0;
  for (std::size_t index = 1; index < line_feeds_.size(); ++index) {
    const std::size_t separator_count =
        std::count(line_feeds_[index - 1], line_feeds_[index], separator_);
    row_count += separator_count > 0 && separator_count == cells_.size() - 1;
  }
  return row_count > 1 && 2 * row_count > line_feeds_.size() - 1 ? row_count : 0;
}

}  // namespace tempreg
