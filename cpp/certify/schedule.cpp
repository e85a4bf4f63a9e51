#include "certify/schedule.h"

#include <algorithm>
#include <limits>
#include <span>

namespace tempreg {
namespace {

constexpr std::size_t never = std::numeric_limits<std::size_t>::max();

/// The 1-based steps at which an attack makes a head uncertain, and lost.
struct Timing {
  std::size_t uncertain_step, lost_step;
};

/// Calls `visit(step, event, was_sure)` for each event in the first `step_count` steps.
template <class Visit>
void for_each_event(const TrustFilter& filter, std::span<const Timing> timings,
                    std::size_t step_count, Visit visit) {
  for (std::size_t head = 0; head < timings.size(); ++head) {
    const auto [uncertain_step, lost_step] = timings[head];
    const bool is_trusted = filter.trusted[head], is_uncertain = uncertain_step < lost_step;
    if (is_uncertain && uncertain_step <= step_count)
      visit(uncertain_step, event_type_count * head + became_uncertain, is_trusted);
    if (lost_step > step_count) continue;
    visit(lost_step,
          event_type_count * head + (is_uncertain ? lost_while_uncertain : lost_while_certain),
          is_trusted && !is_uncertain);
  }
}

/// Appends an attack of up to `step_count` steps, truncated where no vote could survive it.
void add_attack(Schedule& schedule, const TrustFilter& filter, std::span<const Timing> timings,
                std::size_t step_count) {
  struct Step {
    std::size_t event_count, sure_loss_count, position;
  };
  step_count = std::min(step_count, schedule.max_step_count);
  std::vector<Step> plan(step_count + 1);
  for_each_event(filter, timings, step_count, [&](std::size_t step, std::size_t, bool was_sure) {
    ++plan[step].event_count;
    plan[step].sure_loss_count += was_sure;
  });

  std::size_t sure_count = std::ranges::count(filter.trusted, 1);
  const Event null_event{
      .ends_step = false,
      .index = static_cast<std::uint32_t>(event_type_count * filter.head_count())};
  for (std::size_t step = 1; step <= step_count; ++step) {
    sure_count -= plan[step].sure_loss_count;
    if (sure_count < step * schedule.step_cost) {
      schedule.max_step_count = step_count = step - 1;
      break;
    }
    plan[step].position = schedule.events.size();
    schedule.events.insert(schedule.events.end(), std::max<std::size_t>(plan[step].event_count, 1),
                           null_event);
    schedule.events.back().ends_step = true;
  }
  schedule.step_counts.push_back(step_count);
  for_each_event(filter, timings, step_count, [&](std::size_t step, std::size_t event, bool) {
    schedule.events[plan[step].position++].index = event;
  });
}

Schedule create_empty_schedule(std::size_t step_cost, std::size_t head_count) {
  return {
      .step_counts{}, .events{}, .step_cost = step_cost, .max_step_count = head_count / step_cost};
}

}  // namespace

Schedules::Schedules(const TrustFilter& filter, std::size_t coverage, const Checkpoint& checkpoint)
    : suffix(create_empty_schedule(1, filter.head_count())),
      windows(create_empty_schedule(1, filter.head_count())),
      // Each head lost is one vote less for the winner and one more for the rival.
      runs(create_empty_schedule(2 * coverage, filter.head_count())) {
  const std::size_t head_count = filter.head_count();
  std::vector<Timing> timings(head_count);

  for (std::size_t head = 0; head < head_count; ++head) {
    timings[head] = {(filter.flip_thresholds[head] + coverage - 1) / coverage, never};
  }
  add_attack(runs, filter, timings, head_count);

  for (std::size_t head = 0; head < head_count; ++head) {
    std::size_t start = head_count, influence_count = 0;
    while (start > 0 && influence_count < filter.flip_thresholds[head])
      influence_count += filter.influences(--start, head);
    timings[head] = {influence_count < filter.flip_thresholds[head] ? never : head_count - start,
                     head_count - head};
  }
  add_attack(suffix, filter, timings, head_count);

  // For each head, the end of the shortest window from `start` that makes it uncertain. The ends
  // never decrease.
  std::vector<std::size_t> ends(head_count), influence_counts(head_count);
  for (std::size_t start = 0; start < head_count; ++start) {
    checkpoint();
    for (std::size_t head = 0; head < head_count; ++head) {
      const std::size_t threshold = filter.flip_thresholds[head];
      std::size_t& end = ends[head];
      while (end < head_count && influence_counts[head] < threshold)
        influence_counts[head] += filter.influences(end++, head);
      timings[head] = {influence_counts[head] < threshold ? never : end - start,
                       head < start ? never : head - start + 1};
      influence_counts[head] -= filter.influences(start, head);
    }
    add_attack(windows, filter, timings, head_count - start);
  }
}

}  // namespace tempreg
