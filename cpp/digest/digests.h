// Row digests. A table has millions of short rows, and hashlib's call overhead exceeds the time to
// hash one.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "shared/dispatch.h"

namespace tempreg {

inline constexpr std::size_t digest_bytes = 16;

/// Writes the unkeyed 128-bit BLAKE2b digest (RFC 7693) of each message to `digests`, of shape
/// (messages, digest_bytes). Linear in the total length.
template <Isa>
void digest_messages(std::span<const std::string_view> messages, std::byte* digests);

}  // namespace tempreg
