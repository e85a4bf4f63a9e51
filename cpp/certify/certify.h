// Certificates of votes and bounds on scores, for many rows. docs/certifier.md states the rules.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "certify/filter.h"
#include "certify/schedule.h"
#include "certify/timeline.h"
#include "certify/votes.h"
#include "shared/dispatch.h"
#include "shared/matrix.h"
#include "shared/parallel.h"

namespace tempreg {

struct VoteBatch {
  Votes votes;
  LabelSet label_set;
  /// Null for an unfiltered vote.
  const TrustFilter* filter;
};

/// Each has shape (rows,).
struct Certificates {
  std::span<std::int32_t> label, earliness, duration, periods;
  /// Empty for a vote without source groups.
  std::span<std::int32_t> sources;
};

/// Writes each row's winner and radii.
void certify(const VoteBatch& batch, Timeline timeline, const Certificates& output,
             const ParallelOptions& options);

/// Writes to `output`, of shape (rows,), whether an attacker who controls the heads marked in
/// `lost`, of shape (heads,), could change the winner.
void mark_changeable(const VoteBatch& batch, std::span<const bool> lost, std::span<bool> output,
                     const ParallelOptions& options);

// The kernels of those two, in simd/certify.cpp. `schedules` is null if `batch.filter` is.

template <Isa>
void certify_rows(const VoteBatch& batch, Timeline timeline, const Schedules* schedules,
                  RowRange rows, const Certificates& output, const Checkpoint& checkpoint);

template <Isa>
void mark_changeable_rows(const VoteBatch& batch, const HeadRoles& roles, RowRange rows,
                          std::span<bool> output);

struct ScoreBatch {
  /// Shape (rows, heads), float or double. NaN is an abstention.
  Matrix scores;
  /// Null for an unfiltered vote.
  const TrustFilter* filter;
};

/// The periods whose heads are lost, in addition to the timeline's lost groups. At most one field
/// is nonzero, and none exceeds `period_count`.
struct TimeThreat {
  std::size_t suffix;  ///< The number of newest periods.
  std::size_t window;  ///< The length of any one window of consecutive periods.
  std::size_t runs;    ///< The number of arbitrary runs of `coverage` periods.
};

/// Each has shape (rows,).
struct ScoreBounds {
  std::span<double> score, low, high;
};

/// Writes each row's lower median, and its bounds under `threat`.
void bound_scores(const ScoreBatch& batch, Timeline timeline, TimeThreat threat,
                  const ScoreBounds& output, const ParallelOptions& options);

/// The kernel of `bound_scores`, in simd/bounds.cpp. `schedules` is null if `batch.filter` is.
template <Isa>
void bound_row_scores(const ScoreBatch& batch, Timeline timeline, TimeThreat threat,
                      const Schedules* schedules, RowRange rows, const ScoreBounds& output,
                      const Checkpoint& checkpoint);

}  // namespace tempreg
