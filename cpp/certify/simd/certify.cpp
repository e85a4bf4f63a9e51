// One row per lane. Rivals are processed in order of decreasing strength, until none can lower a
// radius in any lane.
#include "certify/certify.h"

#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "certify/cheapest_attack.h"
#include "certify/simd/block.h"
#include "certify/simd/filtered.h"
#include "certify/simd/runs.h"
#include "certify/simd/tally.h"
#include "certify/simd/windows.h"

namespace tempreg::TEMPREG_ISA {
namespace {

// A row with more relevant rivals than this is faster to certify separately, against all at once.
constexpr std::size_t max_rival_count = 8;

/// Writes `convert(lane)` for each of `rows`.
template <class T, class Out, class Convert>
void write_lanes(Vector<T> values, RowRange rows, std::span<Out> output, Convert convert) {
  const auto items = load<std::array<T, lanes<T>>>(&values);
  Out* const destination = output.data() + rows.begin;
  const auto write_items = [&](std::size_t lane_count) {
    for (std::size_t lane = 0; lane < lane_count; ++lane) destination[lane] = convert(items[lane]);
  };
  // A count that is known at compile time needs no loop.
  rows.end - rows.begin == lanes<T> ? write_items(lanes<T>) : write_items(rows.end - rows.begin);
}

/// Visits blocks of `rows` until one does not fit lanes of `T`, and returns the remaining rows.
template <class T, class VisitorFactory>
RowRange visit_while_narrow(const VoteBatch& batch, RowRange rows, VisitorFactory create_visitor) {
  if (rows.begin == rows.end || batch.votes.column_count > max_head_count<T>) return rows;
  VoteBlock<T> block(batch.votes, batch.label_set);
  auto visit = create_visitor(T{});
  while (rows.begin < rows.end) {
    const RowRange block_rows{rows.begin, std::min(rows.end, rows.begin + lanes<T>)};
    if (!block.read_rows(block_rows)) break;
    visit(block.votes(), block_rows);
    rows.begin = block_rows.end;
  }
  return rows;
}

/// Passes blocks of `rows` to `create_visitor(T{})`, for the narrowest lanes `T` that hold them.
template <class VisitorFactory>
void visit_blocks(const VoteBatch& batch, RowRange rows, VisitorFactory create_visitor) {
  rows = visit_while_narrow<std::int8_t>(batch, rows, create_visitor);
  rows = visit_while_narrow<std::int16_t>(batch, rows, create_visitor);
  rows = visit_while_narrow<std::int32_t>(batch, rows, create_visitor);
  // The widest lanes stop only at a vote that is out of range.
  for (std::size_t row = rows.begin; row < rows.end; ++row) {
    for (std::size_t head = 0; head < batch.votes.column_count; ++head) {
      read_checked_vote(batch.votes, row, head, batch.label_set);
    }
  }
  if (rows.begin < rows.end)
    throw std::invalid_argument("votes was modified during the call. Pass a copy.");
}

template <class T, class Suffix, class Windows, class Runs>
class Certifier {
  using V = Vector<T>;

 public:
  Certifier(const VoteBatch& batch, Timeline timeline, const Certificates& output,
            const Checkpoint& checkpoint, Suffix suffix, Windows windows, Runs runs)
      : batch_(batch),
        timeline_(timeline),
        output_(output),
        checkpoint_(checkpoint),
        tally_(batch.votes.column_count, batch.label_set),
        suffix_(std::move(suffix)),
        windows_(std::move(windows)),
        runs_(std::move(runs)) {
    if (!output.sources.empty()) sources_.emplace(Gains<T>::per_group(timeline), 1);
  }

  void operator()(std::span<const V> votes, RowRange rows) {
    if (votes.size() >= min_heads_for_checkpoint) checkpoint_();
    const Winner<T> winner = find_winner(votes);
    Rival<T> rival = tally_.pop_rival();
    for_each_rule([&](auto& rule, bool& is_active) {
      rule.reset(votes, winner);
      rule.update_radius(rival);
      is_active = true;
    });
    // The unvoted rival is at least as strong as any later one.
    V active_lanes = rival.label != unvoted;
    for (std::size_t rival_count = 1; any(active_lanes); ++rival_count) {
      if (votes.size() >= min_heads_for_checkpoint) checkpoint_();
      rival = tally_.pop_rival();
      const auto mask_at_risk = [&](auto& rule) {
        return active_lanes & (rival.strength > rule.compute_safe_strength());
      };
      if (rival_count == max_rival_count && !sources_) {
        certify_rows_separately(votes, winner, mask_at_risk(suffix_), mask_at_risk(windows_));
        is_active_.suffix = is_active_.windows = false;
      }
      // If a rival cannot lower a rule's radius, no weaker rival can.
      bool is_any_active = false;
      for_each_rule([&](auto& rule, bool& is_active) {
        is_active = is_active && any(mask_at_risk(rule));
        if (is_active) rule.update_radius(rival);
        is_any_active |= is_active;
      });
      if (!is_any_active) break;
      active_lanes &= (rival.label != unvoted) & mask_surviving_lost_groups();
    }
    write_certificates(winner, rows);
  }

 private:
  template <class Visit>
  void for_each_rule(Visit visit) {
    visit(suffix_, is_active_.suffix);
    visit(windows_, is_active_.windows);
    visit(runs_, is_active_.runs);
    if (sources_) visit(*sources_, is_active_.sources);
  }

  /// Untrusted heads do not count for the winner, but their labels are among its rivals.
  Winner<T> find_winner(std::span<const V> votes) {
    const TrustFilter* filter = batch_.filter;
    const Winner<T> winner =
        filter ? tally_.count_votes(votes, filter->trusted) : tally_.count_votes(votes);
    if (tally_.voter_count() < votes.size()) tally_.count_votes(votes);
    tally_.set_winner(winner.label);
    return winner;
  }

  /// Returns a mask of the lanes in which a rival wins once the suffix is lost. One more count
  /// excludes all rivals whose votes are in that suffix, for any number of them.
  V mask_suffix_failures(std::span<const V> votes, const Winner<T>& winner) const {
    std::vector<V> clean_votes(votes.size());
    V lead = -suffix_.radius;
    for (std::size_t head = 0; head < votes.size(); ++head) {
      clean_votes[head] =
          splat<T>(votes.size() - head) > suffix_.radius ? votes[head] : splat<T>(abstention);
      lead -= clean_votes[head] == winner.label;
    }
    Tally<T> tally(votes.size(), batch_.label_set);
    tally.count_votes(clean_votes);
    tally.set_winner(winner.label);
    return tally.pop_rival().strength > lead;
  }

  /// Computes the suffix and window radii of the rows still at risk, against all rivals at once.
  [[gnu::noinline]] void certify_rows_separately(std::span<const V> votes, const Winner<T>& winner,
                                                 V suffix_at_risk, V windows_at_risk) {
    if (!batch_.filter && any(suffix_at_risk))
      suffix_at_risk &= mask_suffix_failures(votes, winner);
    const V pending_lanes = suffix_at_risk | windows_at_risk;
    std::vector<Label> row(votes.size());
    for (std::size_t lane = 0; lane < lanes<T>; ++lane) {
      if (!pending_lanes[lane]) continue;
      checkpoint_();
      for (std::size_t head = 0; head < row.size(); ++head) row[head] = votes[head][lane];
      const CheapestAttack attack =
          find_cheapest_attack(row, winner.label[lane], batch_.label_set, 1, batch_.filter);
      suffix_.radius[lane] = attack.suffix;
      windows_.radius[lane] = attack.stop - attack.start - 1;
    }
  }

  V mask_surviving_lost_groups() const {
    return sources_ ? sources_->radius >= splat<T>(timeline_.lost_group_count) : splat<T>(-1);
  }

  /// Converts the radii from lost heads to poisoned periods. They are 0 where every head abstained,
  /// or where the lost groups alone can change the winner.
  void write_certificates(const Winner<T>& winner, RowRange rows) const {
    const auto identity = [](std::int32_t value) { return value; };
    const V is_certified = (winner.label != no_winner_label) & mask_surviving_lost_groups();
    const V duration = max(windows_.radius - splat<T>(timeline_.coverage - 1), V{});
    write_lanes<T>(max(winner.label, splat<T>(abstention)), rows, output_.label, identity);
    write_lanes<T>(
        suffix_.radius | ~is_certified, rows, output_.earliness,
        [lag = timeline_.lag](std::int32_t periods) { return periods < 0 ? 0 : periods + lag; });
    write_lanes<T>(duration & is_certified, rows, output_.duration, identity);
    write_lanes<T>(max(runs_.radius, V{}) & is_certified, rows, output_.periods, identity);
    if (sources_) write_lanes<T>(max(sources_->radius, V{}), rows, output_.sources, identity);
  }

  const VoteBatch& batch_;
  Timeline timeline_;
  const Certificates& output_;
  const Checkpoint& checkpoint_;
  Tally<T> tally_;
  Suffix suffix_;
  Windows windows_;
  Runs runs_;
  std::optional<RunRule<T>> sources_;
  /// Whether a remaining rival may lower each radius.
  struct {
    bool suffix, windows, runs, sources;
  } is_active_{};
};

/// Returns a mask of the lanes whose winner the lost heads could change.
template <class T>
Vector<T> mask_changeable(std::span<const Vector<T>> votes, const HeadRoles& roles,
                          Tally<T>& tally) {
  const Winner<T> winner = tally.count_votes(votes, roles.trusted);
  Vector<T> lead = -splat<T>(roles.lost_count);
  for (std::size_t head = 0; head < votes.size(); ++head) {
    if (roles.sure[head]) lead = votes[head] == winner.label ? lead + 1 : lead;
  }
  tally.count_votes(votes, roles.possible);
  tally.set_winner(winner.label);
  return tally.pop_rival().strength > lead;
}

}  // namespace
}  // namespace tempreg::TEMPREG_ISA

namespace tempreg {

using namespace TEMPREG_ISA;

template <>
void certify_rows<isa>(const VoteBatch& batch, Timeline timeline, const Schedules* schedules,
                       RowRange rows, const Certificates& output, const Checkpoint& checkpoint) {
  const auto create_certifier = [&]<class T, class... Rules>(T, Rules... rules) {
    return Certifier<T, Rules...>(batch, timeline, output, checkpoint, std::move(rules)...);
  };
  if (const TrustFilter* filter = batch.filter) {
    visit_blocks(batch, rows, [&]<class T>(T lane) {
      return create_certifier(lane, FilteredRule<T>(*filter, schedules->suffix),
                              FilteredRule<T>(*filter, schedules->windows),
                              FilteredRule<T>(*filter, schedules->runs));
    });
  } else {
    visit_blocks(batch, rows, [&]<class T>(T lane) {
      return create_certifier(lane, SuffixRule<T>(timeline), WindowRule<T>(timeline),
                              RunRule<T>(Gains<T>::per_period(timeline), timeline.coverage));
    });
  }
}

template <>
void mark_changeable_rows<isa>(const VoteBatch& batch, const HeadRoles& roles, RowRange rows,
                               std::span<bool> output) {
  visit_blocks(batch, rows, [&]<class T>(T) {
    return [&, tally = Tally<T>(batch.votes.column_count, batch.label_set)](
               std::span<const Vector<T>> votes, RowRange block_rows) mutable {
      write_lanes<T>(mask_changeable(votes, roles, tally), block_rows, output,
                     [](T mask) { return mask != 0; });
    };
  });
}

}  // namespace tempreg
