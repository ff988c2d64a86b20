#include "sampling.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>

namespace tercet {
namespace {

constexpr int kSection = 128;  // of the vocabulary

float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// One thread's working copy of a row.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocabulary)
      : kernels_(kernels), vocabulary_(vocabulary), peaks_(pieces(vocabulary, kSection)),
        ranked_peaks_(peaks_), weights_(new float[vocabulary]), ids_(new int[vocabulary]) {}

  // `likeliest` comes in with the size that it should have, so that nothing is allocated here.
  std::optional<Sample> sample(const float* logits, const Draw& draw, Likeliest likeliest) {
    if (!kernels_.all_finite(logits, vocabulary_)) return std::nullopt;
    const float* adjusted = adjust(logits, draw);
    for (int first = 0; first < vocabulary_; first += kSection)
      peaks_[first / kSection] = kernels_.maximum(adjusted + first, section_end(first) - first);
    const float peak = kernels_.maximum(peaks_.data(), int(peaks_.size()));
    if (!std::isfinite(peak)) return std::nullopt;
    gather(adjusted, draw.temperature == 0 ? peak : bound_on_top(draw.top_k));
    const int id = draw.temperature == 0 ? ids_[0] : pick(peak, draw);
    if (!draw.logprobs) return Sample{id, std::nullopt, std::move(likeliest)};
    const float log_total = rank(logits, likeliest);
    return Sample{id, logits[id] - log_total, std::move(likeliest)};
  }

 private:
  const float* adjust(const float* logits, const Draw& draw) {
    if (draw.prompt.empty() && draw.output.empty() && draw.bias.empty() && draw.mask.empty())
      return logits;
    float* adjusted = weights_.get();
    std::copy_n(logits, vocabulary_, adjusted);
    const float penalty = draw.repetition_penalty;
    for (const auto* seen : {&draw.prompt, &draw.output})
      for (int id : *seen)
        adjusted[id] = logits[id] > 0 ? logits[id] / penalty : logits[id] * penalty;
    int* counts = ids_.get();
    for (int id : draw.output) counts[id] = 0;
    for (int id : draw.output)
      adjusted[id] -= draw.frequency_penalty + (counts[id]++ == 0 ? draw.presence_penalty : 0);
    for (auto [id, bias] : draw.bias) adjusted[id] += bias;
    for (int word = 0; word < int(draw.mask.size()); ++word)
      forbid(~draw.mask[word], adjusted + 32 * word, std::min(32, vocabulary_ - 32 * word));
    return adjusted;
  }

  // Most words of a mask forbid all of their tokens, or only a few.
  static void forbid(uint32_t bits, float* logits, int count) {
    if (bits == ~0u) return void(std::fill_n(logits, count, -INFINITY));
    for (; bits && __builtin_ctz(bits) < count; bits &= bits - 1)
      logits[__builtin_ctz(bits)] = -INFINITY;
  }

  int section_end(int first) const { return std::min(first + kSection, vocabulary_); }

  // If k sections reach some logit, so do k tokens. Few others will. Those that a mask forbids
  // are always below the bound.
  float bound_on_top(int k) {
    if (k <= 0 || size_t(k) > peaks_.size()) return -FLT_MAX;
    ranked_peaks_ = peaks_;
    std::nth_element(ranked_peaks_.begin(), ranked_peaks_.end() - k, ranked_peaks_.end());
    return std::max(ranked_peaks_.end()[-k], -FLT_MAX);
  }

  // Makes candidates of the tokens whose logits are at least `bound`.
  void gather(const float* logits, float bound) {
    int size = 0;
    for (int first = 0; first < vocabulary_; first += kSection) {
      if (peaks_[first / kSection] < bound) continue;
      for (int id = first, end = section_end(first); id < end; ++id) {
        const float logit = logits[id];
        weights_[size] = logit;
        ids_[size] = id;
        size += logit >= bound;
      }
    }
    size_ = size;
  }

  int pick(float peak, const Draw& draw) {
    // The largest weight is exactly 1.
    float total =
        kernels_.exponentiate(weights_.get(), size_, peak, 1 / draw.temperature, weights_.get());
    if (0 < draw.top_k && draw.top_k < size_) {
      keep_fewest([&](Tally kept) { return kept.count >= draw.top_k; });
      total = tally(0).sum;
    }
    if (draw.top_p < 1) keep_fewest([&](Tally kept) { return kept.sum >= draw.top_p * total; });
    if (draw.min_p > 0) keep_at_least(draw.min_p);

    double rest = draw.uniform * std::accumulate(weights_.get(), weights_.get() + size_, 0.0);
    int picked = 0;
    for (int i = 0; i < size_ && rest >= 0; ++i) {
      if (weights_[i] > 0) picked = i;
      rest -= weights_[i];
    }
    return ids_[picked];
  }

  // Finds the highest threshold that leaves enough, by bisecting its bits. The candidates are
  // thinned on the way, so only the first few rounds read the whole vocabulary.
  template <class Enough>
  void keep_fewest(Enough enough) {
    uint32_t low = 0, high = 0x3f800001;  // 0, and the float after 1
    while (high - low > 1) {
      const uint32_t middle = low + (high - low) / 2;
      const Tally kept = tally(from_bits(middle));
      (enough(kept) ? low : high) = middle;
      if (low == middle && kept.count < size_ / 8) keep_at_least(from_bits(low));
    }
    keep_at_least(from_bits(low));
  }

  Tally tally(float threshold) const {
    return kernels_.tally_at_least(weights_.get(), size_, threshold);
  }

  void keep_at_least(float threshold) {
    int kept = 0;
    for (int i = 0, size = size_; i < size; ++i) {
      const float weight = weights_[i];
      weights_[kept] = weight;
      ids_[kept] = ids_[i];
      kept += weight >= threshold;
    }
    size_ = kept;
  }

  // Fills `top` with the likeliest tokens' logprobs, and returns the log of the softmax's sum.
  float rank(const float* logits, Likeliest& top) {
    const float peak = kernels_.maximum(logits, vocabulary_);
    const float log_total =
        peak + std::log(kernels_.exponentiate(logits, vocabulary_, peak, 1, weights_.get()));
    std::fill(top.begin(), top.end(), std::pair(0, -INFINITY));
    for (int id = 0; id < vocabulary_ && !top.empty(); ++id) {
      if (logits[id] <= top.back().second) continue;
      size_t place = top.size() - 1;
      for (; place > 0 && top[place - 1].second < logits[id]; --place) top[place] = top[place - 1];
      top[place] = {id, logits[id]};
    }
    for (auto& entry : top) entry.second -= log_total;
    return log_total;
  }

  const Kernels& kernels_;
  const int vocabulary_;
  std::vector<float> peaks_, ranked_peaks_;  // of each section
  // The candidates that are left, in order of id.
  std::unique_ptr<float[]> weights_;
  std::unique_ptr<int[]> ids_;
  int size_ = 0;
};

void check(const Draw& draw, int vocabulary) {
  auto check_id = [&](int id) {
    require(0 <= id && id < vocabulary, "a token id is out of range");
  };
  for (int id : draw.prompt) check_id(id);
  for (int id : draw.output) check_id(id);
  for (const auto& entry : draw.bias) check_id(entry.first);
  require(draw.mask.empty() || int(draw.mask.size()) == pieces(vocabulary, 32),
          "a mask does not fit the vocabulary");
  require(draw.temperature >= 0 && draw.min_p <= 1 && draw.logprobs.value_or(0) >= 0,
          "a draw's settings are out of range");
}

}  // namespace

std::vector<std::optional<Sample>> sample(Processor& processor, const float* logits, int vocabulary,
                                          const std::vector<Draw>& draws) {
  std::vector<Likeliest> likeliest;
  for (const Draw& draw : draws) {
    check(draw, vocabulary);
    likeliest.emplace_back(std::min(draw.logprobs.value_or(0), vocabulary));
  }
  std::vector<Sampler> samplers;
  for (int thread = 0; thread < (draws.size() > 1 ? processor.pool.threads() : 1); ++thread)
    samplers.emplace_back(processor.kernels, vocabulary);

  std::vector<std::optional<Sample>> samples(draws.size());
  processor.pool.for_each(int(draws.size()), [&](int row, int thread) {
    samples[row] = samplers[thread].sample(logits + size_t(row) * vocabulary, draws[row],
                                           std::move(likeliest[row]));
  });
  return samples;
}

}  // namespace tercet
