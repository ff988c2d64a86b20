#include "compress.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "processor.h"

namespace tercet {
namespace {

// An exception takes 32 bits and some time, so with more than this the rest gain too little.
constexpr size_t kWeightsPerException = 256;
constexpr int kLine = 4 * kStrip;  // in bytes

// The bfloat16 that each E4M3 code stands for.
const auto kWidened = [] {
  std::array<uint16_t, 256> table;
  for (int code = 0; code < 256; ++code) {
    const int exponent = code >> 3 & 15, mantissa = code % 8 + (exponent ? 8 : 0);
    const float value = code % 128 == 127 ? NAN : std::ldexp(mantissa, std::max(exponent, 1) - 10);
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    table[code] = (bits >> 16 & 0x7fff) | code / 128 << 15;
  }
  return table;
}();

// One strip's weights for an octet of inputs, as bfloat16, in the order of their low bytes.
using Octet = std::array<uint16_t, kOctet * kStrip>;

struct HighBytes {
  std::array<uint8_t, 16> commonest;
  size_t exceptions;
};

// A matrix's words, as they are before they are compressed.
struct Source {
  Format format;
  uint32_t* words;
  int inputs, panels;

  int lines() const { return kOctet * bits_of(format) / 32; }  // of an octet
  int octets() const { return word_count(inputs, format) / lines(); }
  size_t strip_words() const { return size_t(word_count(inputs, format)) * kStrip; }
  uint8_t* strip(int panel, int index) const {
    return reinterpret_cast<uint8_t*>(words + (size_t(index) * panels + panel) * strip_words());
  }

  Octet read(int panel, int index, int octet) const {
    const uint8_t* bytes = strip(panel, index) + size_t(octet) * lines() * kLine;
    Octet weights;
    for (int run = 0; run < kStrip; ++run) {  // one pair of inputs, of four outputs
      const int half = run / 8, outputs = run / 2 % 4, pair = run % 2;
      if (format == Format::bfloat16) {
        memcpy(&weights[8 * run], bytes + (2 * half + pair) * kLine + 16 * outputs, 16);
        continue;
      }
      const uint8_t* codes = bytes + half * kLine + 16 * outputs + 2 * pair;
      for (int i = 0; i < 8; ++i) weights[8 * run + i] = kWidened[codes[i / 2 * 4 + i % 2]];
    }
    return weights;
  }
};

HighBytes choose_table(const Source& source, int panel) {
  size_t partial[8][256] = {};  // apart, so that a count need not wait for the one before
  for (int strip = 0; strip < kStrips; ++strip) {
    for (int octet = 0; octet < source.octets(); ++octet) {
      const Octet weights = source.read(panel, strip, octet);
      for (size_t run = 0; run < weights.size(); run += 8)
        for (int i = 0; i < 8; ++i) ++partial[i][weights[run + i] >> 8];
    }
  }
  std::array<size_t, 256> counts{};
  for (const auto& part : partial)
    for (int byte = 0; byte < 256; ++byte) counts[byte] += part[byte];
  HighBytes table{{}, size_t(source.octets()) * kOctet * kPanel};
  for (uint8_t& byte : table.commonest) {
    byte = std::max_element(counts.begin(), counts.end()) - counts.begin();
    table.exceptions -= std::exchange(counts[byte], 0);
  }
  return table;
}

// Each strip shrinks toward its own start. `next` is the index of the panel's first exception.
void encode(const Source& source, int panel, const HighBytes& table, uint32_t* codebooks, size_t next) {
  uint32_t* codebook = codebooks + size_t(panel) * codebook_words(source.inputs);
  memcpy(codebook, table.commonest.data(), table.commonest.size());
  uint32_t* starts = codebook + kTableWords;
  constexpr uint8_t kNoCode = 16;  // it is stored as 0
  uint8_t code_of[256];
  memset(code_of, kNoCode, sizeof code_of);
  for (int code = 0; code < 16; ++code) code_of[table.commonest[code]] = code;
  const bool has_line_of_codes = source.format == Format::bfloat16;

  for (int octet = 0; octet < source.octets(); ++octet) {
    const int place = octet % (kSlice / kOctet);
    if (place == 0) *starts++ = next;
    for (int strip = 0; strip < kStrips; ++strip) {
      const Octet weights = source.read(panel, strip, octet);
      uint8_t codes[2 * kLine], any = 0;
      for (int i = 0; i < 2 * kLine; ++i) any |= codes[i] = code_of[weights[i] >> 8];
      for (int i = 0; any & kNoCode && i < 2 * kLine; ++i) {
        if (codes[i] != kNoCode) continue;
        const int offset = ((2 * place + i / kLine) * kStrips + strip) * kLine + i % kLine;
        codebooks[next++] = offset << 8 | ((weights[i] >> 8) ^ table.commonest[0]);
        codes[i] = 0;
      }
      uint8_t* out = source.strip(panel, strip) + size_t(octet) * (2 + has_line_of_codes) * kLine;
      for (int i = 0; i < 2 * kLine; ++i) out[i] = weights[i] | (has_line_of_codes ? 0 : codes[i]);
      for (int i = 0; has_line_of_codes && i < kLine; ++i)
        out[2 * kLine + i] = codes[i] | codes[kLine + i] << 4;
    }
  }
  *starts = next;
}

}  // namespace

std::vector<uint32_t> compress(Pool& pool, Format format, uint32_t* words, int inputs, int outputs) {
  const bool is_optional = format == Format::bfloat16;
  require(is_optional || format == Format::fp8, "this format cannot be compressed");
  if (is_optional && inputs % kOctet) return {};
  const Source source{format, words, inputs, ceil_div(outputs, kPanel)};
  std::vector<HighBytes> tables(source.panels);
  pool.for_each(source.panels, [&](int panel, int) { tables[panel] = choose_table(source, panel); });

  std::vector<size_t> starts{size_t(source.panels) * codebook_words(inputs)};
  for (const HighBytes& table : tables) starts.push_back(starts.back() + table.exceptions);
  const size_t weights = size_t(source.panels) * kPanel * inputs;
  if (is_optional && starts.back() - starts[0] > weights / kWeightsPerException) return {};
  require(starts.back() <= UINT32_MAX, "the matrix is too large");

  std::vector<uint32_t> codebooks(starts.back());
  pool.for_each(source.panels, [&](int panel, int) {
    encode(source, panel, tables[panel], codebooks.data(), starts[panel]);
  });
  const size_t kept = source.strip_words() / 4 * 3;
  for (size_t strip = 1; is_optional && strip < size_t(source.panels) * kStrips; ++strip)
    memmove(words + strip * kept, words + strip * source.strip_words(), kept * sizeof *words);
  return codebooks;
}

}  // namespace tercet
