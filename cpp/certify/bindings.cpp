// The Python bindings of the certifier.
#include <algorithm>
#include <array>
#include <limits>
#include <memory>
#include <optional>
#include <tuple>

#include "certify/certify.h"
#include "certify/cheapest_attack.h"
#include "shared/bindings.h"

namespace tempreg {
namespace {

constexpr std::size_t max_head_count = 65535;
constexpr Label max_label = std::numeric_limits<Label>::max();
constexpr std::int32_t max_lag = 1'000'000'000;

using OptionalNearMatrix = std::optional<DenseArray<bool>>;
using TimelineFields = std::tuple<std::size_t, std::size_t, std::size_t, std::int32_t, std::size_t>;

Matrix as_head_matrix(const char* name, const py::array& array) {
  const Matrix matrix = as_matrix(name, array);
  require(matrix.column_count >= 1 && matrix.column_count <= max_head_count,
          "head_count must be in [1, MAX_HEADS].");
  return matrix;
}

Votes as_votes(const py::array& array, std::size_t first_row) {
  const char dtype_kind = array.dtype().kind();
  require(dtype_kind == 'i' || dtype_kind == 'u', "votes must have an integer dtype.");
  return {as_head_matrix("votes", array), dtype_kind == 'i', first_row};
}

LabelSet as_label_set(std::optional<Label> class_count) {
  require(!class_count || *class_count >= 2, "class_count must be at least 2.");
  return {.max_label = class_count ? *class_count - 1 : max_label, .is_open = !class_count};
}

/// Returns null if `near` is None.
std::unique_ptr<const TrustFilter> as_filter(const OptionalNearMatrix& near,
                                             std::size_t head_count) {
  if (!near) return {};
  require(as_span(*near).size() == head_count * head_count, "near must have shape (heads, heads).");
  return std::make_unique<TrustFilter>(as_span(*near), head_count);
}

Timeline as_timeline(const TimelineFields& fields, std::size_t head_count) {
  const auto [period_count, group_count, coverage, lag, lost_group_count] = fields;
  require(group_count >= 1 && period_count == head_count / group_count &&
              head_count % group_count == 0 && lost_group_count <= group_count,
          "head_count must be period_count * group_count, and lost_group_count <= group_count.");
  require(coverage >= 1 && coverage <= period_count && lag >= 0 && lag <= max_lag,
          "coverage must be in [1, period_count], and lag in [0, MAX_LAG].");
  return {period_count, group_count, coverage, lag, lost_group_count};
}

void bind_certify(py::array array, std::size_t first_row, std::optional<Label> class_count,
                  OptionalNearMatrix near, TimelineFields fields, std::size_t thread_count,
                  std::vector<py::array> outputs) {
  const Votes votes = as_votes(array, first_row);
  const auto filter = as_filter(near, votes.column_count);
  const Timeline timeline = as_timeline(fields, votes.column_count);
  const bool has_groups = outputs.size() == 5;
  require(has_groups
              ? !filter
              : outputs.size() == 4 && timeline.group_count == 1 && timeline.lost_group_count == 0,
          "outputs must be 5 arrays with near=None, or 4 arrays with group_count=1.");
  const auto get_output = [&](std::size_t index) {
    return index < outputs.size() ? as_output<std::int32_t>(outputs[index], votes.row_count)
                                  : std::span<std::int32_t>();
  };
  const Certificates output{get_output(0), get_output(1), get_output(2), get_output(3),
                            get_output(4)};
  const VoteBatch batch{votes, as_label_set(class_count), filter.get()};
  const GilRelease gil_release;
  certify(batch, timeline, output, gil_release.create_options(thread_count));
}

void bind_bound_scores(py::array array, OptionalNearMatrix near, TimelineFields fields,
                       std::array<std::size_t, 3> threat, std::size_t thread_count, py::array score,
                       py::array low, py::array high) {
  const Matrix scores = as_head_matrix("scores", array);
  require(array.dtype().kind() == 'f' && (scores.item_size == 4 || scores.item_size == 8),
          "scores must be float32 or float64.");
  const auto filter = as_filter(near, scores.column_count);
  const Timeline timeline = as_timeline(fields, scores.column_count);
  require(!filter || (timeline.group_count == 1 && timeline.lost_group_count == 0),
          "near must be None with source groups.");
  require(std::ranges::max(threat) <= timeline.period_count && std::ranges::count(threat, 0u) >= 2,
          "threat must have at most one nonzero item, of at most period_count.");
  const auto get_output = [&](py::array destination) {
    return as_output<double>(destination, scores.row_count);
  };
  const ScoreBounds output{get_output(score), get_output(low), get_output(high)};
  const GilRelease gil_release;
  bound_scores({scores, filter.get()}, timeline, {threat[0], threat[1], threat[2]}, output,
               gil_release.create_options(thread_count));
}

void bind_mark_changeable(py::array array, std::size_t first_row, std::optional<Label> class_count,
                          OptionalNearMatrix near, DenseArray<bool> lost, std::size_t thread_count,
                          py::array changed) {
  const Votes votes = as_votes(array, first_row);
  const auto filter = as_filter(near, votes.column_count);
  const VoteBatch batch{votes, as_label_set(class_count), filter.get()};
  const std::span<const bool> mask = as_span(lost);
  require(mask.size() == batch.votes.column_count, "lost must have shape (heads,).");
  const std::span<bool> output = as_output<bool>(changed, batch.votes.row_count);
  const GilRelease gil_release;
  mark_changeable(batch, mask, output, gil_release.create_options(thread_count));
}

auto bind_find_cheapest_attack(DenseArray<Label> votes, Label winner,
                               std::optional<Label> class_count, std::size_t group_count,
                               OptionalNearMatrix near) {
  const std::vector<Label> row(votes.data(), votes.data() + votes.size());
  require(winner >= 0 && !row.empty() && std::ranges::min(row) >= abstention,
          "winner must be at least 0, and votes non-empty and at least -1.");
  require(group_count >= 1 && row.size() % group_count == 0,
          "group_count must divide the number of votes.");
  const auto filter = as_filter(near, row.size());
  const LabelSet label_set = as_label_set(class_count);
  const GilRelease gil_release;
  const CheapestAttack attack =
      find_cheapest_attack(row, winner, label_set, group_count, filter.get());
  return std::tuple(attack.start, attack.stop,
                    attack.rival == unvoted ? std::nullopt : std::optional(attack.rival));
}

}  // namespace

void define_certify(py::module_& module) {
  module.attr("MAX_HEADS") = max_head_count;
  module.attr("MAX_LABEL") = max_label;
  module.attr("MAX_LAG") = max_lag;
  module.def("certify", bind_certify);
  module.def("bound_scores", bind_bound_scores);
  module.def("mark_changeable", bind_mark_changeable);
  module.def("find_cheapest_attack", bind_find_cheapest_attack);
}

}  // namespace tempreg
