// The probabilities of linear detector heads, bitwise independent of the other heads and rows.
#pragma once

#include <cstddef>
#include <span>

namespace tempreg {

/// Adds `inputs`, of shape (rows, width), times `weights`, of shape (width, heads), to `log_odds`,
/// of shape (rows, heads), and applies the logistic function in place. Each sum runs in the order
/// of the inputs. A NaN sum gives 0.5.
template <class T>
void compute_linear_probabilities(std::span<const T> inputs, std::span<const double> weights,
                                  std::size_t width, std::span<double> log_odds);

}  // namespace tempreg
