#include "sampling.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <memory>

namespace tercet {
namespace {

constexpr int kSection = 128;  // tokens; a section whose largest logit is too low is skipped whole

// Floats as integers of the same order, and back.
uint32_t to_rank(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

float from_rank(uint32_t rank) {
  const uint32_t bits = rank >> 31 ? rank ^ 1u << 31 : ~rank;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// In (0, 1), from SplitMix64's top 31 bits, which its last step does not change.
double uniform(uint64_t seed, int id) {
  uint64_t bits = seed + (id + 1) * 0x9E3779B97F4A7C15u;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
  return (int(bits >> 33) + 0.5) * 0x1p-31;
}

// Samples one row at a time. Each thread has its own, for the scratch buffers.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocabulary)
      : kernels_(kernels), vocabulary_(vocabulary), maxima_(ceil_div(vocabulary, kSection)),
        ranked_maxima_(maxima_), weights_(new float[vocabulary]), ids_(new int[vocabulary]) {}

  // The caller sizes `top`, because a pool task must not throw and so must not allocate.
  std::optional<Sample> sample(const float* logits, const SamplingRow& params, TopLogprobs top) {
    if (!kernels_.all_finite(logits, vocabulary_)) return std::nullopt;
    const float* adjusted = adjust(logits, params);
    for (int first = 0; first < vocabulary_; first += kSection)
      maxima_[first / kSection] = kernels_.maximum(adjusted + first, section_end(first) - first);
    const float highest = kernels_.maximum(maxima_.data(), int(maxima_.size()));
    if (!std::isfinite(highest)) return std::nullopt;
    gather(adjusted, params.temperature == 0 ? highest : top_k_lower_bound(params.top_k));
    const int id = params.temperature == 0 ? ids_[0] : sample_candidate(highest, params);
    if (!params.logprobs) return Sample{id, std::nullopt, std::move(top)};
    const float logsumexp = fill_top_logprobs(logits, top);
    return Sample{id, logits[id] - logsumexp, std::move(top)};
  }

 private:
  const float* adjust(const float* logits, const SamplingRow& params) {
    if (params.prompt.empty() && params.output.empty() && params.bias.empty() &&
        params.mask.empty())
      return logits;
    float* adjusted = weights_.get();
    std::copy_n(logits, vocabulary_, adjusted);
    const float penalty = params.repetition_penalty;
    for (const auto* seen : {&params.prompt, &params.output})
      for (int id : *seen)
        adjusted[id] = logits[id] > 0 ? logits[id] / penalty : logits[id] * penalty;
    int* counts = ids_.get();
    for (int id : params.output) counts[id] = 0;
    for (int id : params.output)
      adjusted[id] -= params.frequency_penalty + (counts[id]++ == 0 ? params.presence_penalty : 0);
    for (auto [id, bias] : params.bias) adjusted[id] += bias;
    for (int word = 0; word < int(params.mask.size()); ++word)
      apply_mask(~params.mask[word], adjusted + 32 * word, std::min(32, vocabulary_ - 32 * word));
    return adjusted;
  }

  // A set bit forbids its token. Most words of a mask forbid either all 32 or only a few.
  static void apply_mask(uint32_t bits, float* logits, int count) {
    if (bits == ~0u) return void(std::fill_n(logits, count, -INFINITY));
    for (; bits && __builtin_ctz(bits) < count; bits &= bits - 1)
      logits[__builtin_ctz(bits)] = -INFINITY;
  }

  int section_end(int first) const { return std::min(first + kSection, vocabulary_); }

  // The k-th largest section maximum: at least k tokens reach it, and usually few more. The bound
  // is finite, so that masked tokens are always below it.
  float top_k_lower_bound(int k) {
    if (k <= 0 || size_t(k) > maxima_.size()) return -FLT_MAX;
    ranked_maxima_ = maxima_;
    std::nth_element(ranked_maxima_.begin(), ranked_maxima_.end() - k, ranked_maxima_.end());
    return std::max(ranked_maxima_.end()[-k], -FLT_MAX);
  }

  // Collects the tokens whose logits are at least `bound`, as the candidates.
  void gather(const float* logits, float bound) {
    int size = 0;
    for (int first = 0; first < vocabulary_; first += kSection) {
      if (maxima_[first / kSection] < bound) continue;
      for (int id = first, end = section_end(first); id < end; ++id) {
        const float logit = logits[id];
        weights_[size] = logit;
        ids_[size] = id;
        size += logit >= bound;
      }
    }
    size_ = size;
  }

  int sample_candidate(float highest, const SamplingRow& params) {
    // By logits, as distinct ones may have the same weight.
    if (0 < params.top_k && params.top_k < size_)
      keep_fewest(-FLT_MAX, highest, [&](Tally kept) { return kept.count >= params.top_k; });
    // The largest weight is exactly 1.
    const float total = kernels_.exponentiate(weights_.get(), size_, highest,
                                              1 / params.temperature, weights_.get());
    if (params.top_p < 1)
      keep_fewest(0, 1, [&](Tally kept) { return kept.sum >= params.top_p * total; });
    if (params.min_p > 0) keep_at_least(params.min_p);
    return draw(params.seed);
  }

  // The candidate with the least noise for its weight.
  int draw(uint64_t seed) const {
    double least = DBL_MAX;
    int picked = 0;
    for (int i = 0; i < size_; ++i) {
      const double u = uniform(seed, ids_[i]), to_beat = least * weights_[i];
      if (u >= to_beat) continue;  // the noise is above u, so few tokens need their logarithm
      if (const double noise = -std::log1p(-u); noise < to_beat) {
        least = noise / weights_[i];
        picked = i;
      }
    }
    return ids_[picked];
  }

  // Keeps the candidates at or above the highest threshold that satisfies `enough`, found by
  // bisecting the float's bits. Dropping candidates on the way makes the later rounds cheap.
  template <class Enough>
  void keep_fewest(float lowest, float highest, Enough enough) {
    uint32_t low = to_rank(lowest), high = to_rank(highest) + 1;
    while (high - low > 1) {
      const uint32_t middle = low + (high - low) / 2;
      const Tally kept = tally(from_rank(middle));
      (enough(kept) ? low : high) = middle;
      if (low == middle && kept.count < size_ / 8) keep_at_least(from_rank(low));
    }
    keep_at_least(from_rank(low));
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

  // Returns the log-sum-exp of the logits.
  float fill_top_logprobs(const float* logits, TopLogprobs& top) {
    const float highest = kernels_.maximum(logits, vocabulary_);
    const float logsumexp =
        highest + std::log(kernels_.exponentiate(logits, vocabulary_, highest, 1, weights_.get()));
    std::fill(top.begin(), top.end(), std::pair(0, -INFINITY));
    for (int id = 0; id < vocabulary_ && !top.empty(); ++id) {
      if (logits[id] <= top.back().second) continue;
      size_t slot = top.size() - 1;
      for (; slot > 0 && top[slot - 1].second < logits[id]; --slot) top[slot] = top[slot - 1];
      top[slot] = {id, logits[id]};
    }
    for (auto& entry : top) entry.second -= logsumexp;
    return logsumexp;
  }

  const Kernels& kernels_;
  const int vocabulary_;
  std::vector<float> maxima_, ranked_maxima_;  // of each section; the second is scratch space
  // The remaining candidates, in order of id: first their logits, then unnormalized probabilities.
  std::unique_ptr<float[]> weights_;
  std::unique_ptr<int[]> ids_;
  int size_ = 0;
};

void check(const SamplingRow& params, int vocabulary) {
  auto check_id = [&](int id) {
    require(0 <= id && id < vocabulary, "a token id is out of range");
  };
  for (int id : params.prompt) check_id(id);
  for (int id : params.output) check_id(id);
  for (const auto& entry : params.bias) check_id(entry.first);
  require(params.mask.empty() || int(params.mask.size()) == ceil_div(vocabulary, 32),
          "a mask does not fit the vocabulary");
  require(params.temperature >= 0 && params.min_p <= 1 && params.logprobs.value_or(0) >= 0,
          "a sampling row's settings are out of range");
}

}  // namespace

std::vector<std::optional<Sample>> sample(Processor& processor, const float* logits, int vocabulary,
                                          const std::vector<SamplingRow>& rows) {
  std::vector<TopLogprobs> top;
  for (const SamplingRow& params : rows) {
    check(params, vocabulary);
    top.emplace_back(std::min(params.logprobs.value_or(0), vocabulary));
  }
  std::vector<Sampler> samplers;
  for (int thread = 0; thread < (rows.size() > 1 ? processor.pool.threads() : 1); ++thread)
    samplers.emplace_back(processor.kernels, vocabulary);

  std::vector<std::optional<Sample>> samples(rows.size());
  processor.pool.for_each(int(rows.size()), [&](int row, int thread) {
    samples[row] = samplers[thread].sample(logits + size_t(row) * vocabulary, rows[row],
                                           std::move(top[row]));
  });
  return samples;
}

}  // namespace tercet
