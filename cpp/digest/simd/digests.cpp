// One message per lane. A lane whose message has ended is idle until the longest one ends.
#include "digest/digests.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "shared/simd/vector.h"

namespace tempreg::TEMPREG_ISA {
namespace {

static_assert(std::endian::native == std::endian::little);

using Word = std::uint64_t;
using Words = Vector<Word>;

constexpr std::size_t lane_count = lanes<Word>, block_bytes = 128;
constexpr Word initialization_vector[8] = {
    0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b, 0xa54ff53a5f1d36f1,
    0x510e527fade682d1, 0x9b05688c2b3e6c1f, 0x1f83d9abfb41bd6b, 0x5be0cd19137e2179};
/// The order in which each round reads a block's words, one to a hexadecimal digit.
constexpr Word message_schedules[10] = {0x0123456789abcdef, 0xea489fd61c02b753, 0xb8c052fdae367194,
                                        0x7931dcbe265a40f8, 0x905724afe1bc683d, 0x2c6a0b834d75fe19,
                                        0xc51fed4a0763928b, 0xdb7ec13950f4862a, 0x6fe9b308c2d714a5,
                                        0xa2847615fb9e3cd0};

/// AVX2 has no rotate instruction, but shuffles bytes in one instruction.
template <int bits>
[[gnu::always_inline]] inline Words rotate_right(Words words) {
  if constexpr (isa != Isa::avx2 || bits % 8 != 0) {
    return words >> bits | words << (64 - bits);
  } else {
    const auto bytes = reinterpret_cast<Vector<std::uint8_t>>(words);
    return [&]<std::size_t... i>(std::index_sequence<i...>) {
      return reinterpret_cast<Words>(
          __builtin_shufflevector(bytes, bytes, (i / 8 * 8 + (i + bits / 8) % 8)...));
    }(std::make_index_sequence<vector_bytes>());
  }
}

[[gnu::always_inline]] inline void mix_words(Words& a, Words& b, Words& c, Words& d, Words x,
                                             Words y) {
  a += b + x, d = rotate_right<32>(d ^ a), c += d, b = rotate_right<24>(b ^ c);
  a += b + y, d = rotate_right<16>(d ^ a), c += d, b = rotate_right<63>(b ^ c);
}

/// Compresses `block` into `state`. `byte_counts` has each lane's bytes so far, and `final_mask` is
/// all ones in the lanes for which this is the final block.
void compress(Words (&state)[8], const Words (&block)[16], Words byte_counts, Words final_mask) {
  Words v[16];
  for (int i = 0; i < 8; ++i) v[i] = state[i], v[i + 8] = splat<Word>(initialization_vector[i]);
  v[12] ^= byte_counts, v[14] ^= final_mask;
#pragma GCC unroll 12
  for (int round = 0; round < 12; ++round) {
    const auto get_word = [&](int position) {
      return block[message_schedules[round % 10] >> (60 - 4 * position) & 15];
    };
    mix_words(v[0], v[4], v[8], v[12], get_word(0), get_word(1));
    mix_words(v[1], v[5], v[9], v[13], get_word(2), get_word(3));
    mix_words(v[2], v[6], v[10], v[14], get_word(4), get_word(5));
    mix_words(v[3], v[7], v[11], v[15], get_word(6), get_word(7));
    mix_words(v[0], v[5], v[10], v[15], get_word(8), get_word(9));
    mix_words(v[1], v[6], v[11], v[12], get_word(10), get_word(11));
    mix_words(v[2], v[7], v[8], v[13], get_word(12), get_word(13));
    mix_words(v[3], v[4], v[9], v[14], get_word(14), get_word(15));
  }
  for (int i = 0; i < 8; ++i) state[i] ^= v[i] ^ v[i + 8];
}

void digest_batch(std::span<const std::string_view> messages, std::byte* digests) {
  Words state[8];
  for (int i = 0; i < 8; ++i) state[i] = splat<Word>(initialization_vector[i]);
  state[0] ^= 0x01010000 | digest_bytes;
  for (std::size_t start = 0, pending_count = messages.size(); pending_count;
       start += block_bytes) {
    std::array<Word, 16> words[lane_count] = {};
    std::array<Word, lane_count> byte_counts{}, final_mask{};
    for (std::size_t lane = 0; lane < messages.size(); ++lane) {
      const std::string_view message = messages[lane];
      if (start && start >= message.size()) continue;  // An empty message has one block.
      byte_counts[lane] =
          start + message.copy(reinterpret_cast<char*>(&words[lane]), block_bytes, start);
      final_mask[lane] = byte_counts[lane] == message.size() ? ~Word{} : 0;
    }
    Words block[16];
    [&]<std::size_t... lane>(std::index_sequence<lane...>) {
      for (int i = 0; i < 16; ++i) block[i] = Words{words[lane][i]...};
    }(std::make_index_sequence<lane_count>());
    compress(state, block, load<Words>(&byte_counts), load<Words>(&final_mask));
    for (std::size_t lane = 0; lane < messages.size(); ++lane) {
      if (!final_mask[lane]) continue;
      store(digests + lane * digest_bytes, std::array<Word, 2>{state[0][lane], state[1][lane]});
      --pending_count;
    }
  }
}

}  // namespace
}  // namespace tempreg::TEMPREG_ISA

template <>
void tempreg::digest_messages<tempreg::Isa::TEMPREG_ISA>(std::span<const std::string_view> messages,
                                                         std::byte* digests) {
  for (std::size_t first = 0; first < messages.size(); first += TEMPREG_ISA::lane_count) {
    const std::size_t batch_size = std::min(TEMPREG_ISA::lane_count, messages.size() - first);
    TEMPREG_ISA::digest_batch(messages.subspan(first, batch_size), digests + first * digest_bytes);
  }
}
