// Every attack on a filtered vote, as steps that are computed once and replayed for each row.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "certify/filter.h"
#include "shared/parallel.h"

namespace tempreg {

/// The state transitions of a head as an attack grows.
enum EventType : std::uint32_t {
  became_uncertain,
  lost_while_certain,
  lost_while_uncertain,
  event_type_count
};

struct Event {
  bool ends_step;
  /// `event_type_count * head + type`, or `event_type_count * head_count` for the null event, which
  /// fills a step without transitions.
  std::uint32_t index;
};

/// The attacks of one threat model. Each grows one step at a time.
struct Schedule {
  /// For each attack, its number of steps. `events` concatenates the steps of all attacks.
  std::vector<std::uint32_t> step_counts;
  std::vector<Event> events;
  /// The decrease of the winner's lead in each step, in addition to the costs of its events.
  std::size_t step_cost;
  /// No vote, even a unanimous one, survives more steps than this.
  std::size_t max_step_count;
};

/// Takes O(heads^2) time and memory.
struct Schedules {
  Schedules(const TrustFilter& filter, std::size_t coverage, const Checkpoint& checkpoint);

  Schedule suffix;   ///< Each step loses the newest remaining head.
  Schedule windows;  ///< One attack starts at each head; each step loses the next head.
  Schedule runs;     ///< Each step loses `coverage` heads, assumed to be the worst case.
};

}  // namespace tempreg
