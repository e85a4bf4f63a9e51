// Nearness and trust of sources, from a matrix of distances.
#pragma once

#include <cstddef>
#include <span>

#include "shared/matrix.h"
#include "shared/parallel.h"

namespace tempreg {

// `distances` and `thresholds` have shape (sources, sources), are float32 or float64, and are not
// copied. Each function throws with the indices of an asymmetric or NaN entry. Diagonals are
// ignored.

/// Writes `distances < thresholds` to `near`, of shape (sources, sources), with a false diagonal.
void mark_near(const Matrix& distances, const Matrix& thresholds, std::span<bool> near,
               const ParallelOptions& options);

/// Writes to `trusted`, of shape (sources,), whether each source is near a quorum of the others.
void mark_trusted(const Matrix& distances, const Matrix& thresholds, std::span<bool> trusted,
                  const ParallelOptions& options);

/// Writes to `scores`, of shape (sources,), each source's quorum-th smallest distance to another
/// source, or 0 if there is only one source.
void score_sources(const Matrix& distances, std::span<double> scores,
                   const ParallelOptions& options);

}  // namespace tempreg
