#include "router.h"

#include <algorithm>
#include <cmath>

#include "processor.h"

namespace tercet {
namespace {

constexpr int kMaxExperts = 4096;

// The indexes of the k largest values, from the largest. Ties go to the earlier one.
void find_largest(const float* values, int count, int k, int* best) {
  for (int index = 0; index < count; ++index) {
    if (index >= k && !(values[index] > values[best[k - 1]])) continue;
    int rank = std::min(index, k - 1);
    for (; rank > 0 && values[index] > values[best[rank - 1]]; --rank) best[rank] = best[rank - 1];
    best[rank] = index;
  }
}

void keep_best_groups(float* ranking, int size, int groups, int top_groups) {
  float scores[kMaxExperts / 2];
  int best[kMaxExperts / 2];
  for (int group = 0; group < groups; ++group) {
    const float* members = ranking + group * size;
    find_largest(members, size, 2, best);
    scores[group] = members[best[0]] + members[best[1]];
  }
  find_largest(scores, groups, top_groups, best);
  for (int group = 0; group < groups; ++group)
    if (std::find(best, best + top_groups, group) == best + top_groups)
      std::fill_n(ranking + group * size, size, -INFINITY);
}

}  // namespace

void Routing::check(int experts) const {
  require(experts <= kMaxExperts, "there are too many experts");
  require(0 < top_k && top_k <= experts, "more experts are chosen than there are");
  for (const auto* values : {&bias, &scales})
    require(values->empty() || values->size() == size_t(experts),
            "the router's constants do not fit the experts");
  require(top_groups >= groups || (top_groups > 0 && experts % groups == 0 && experts > groups),
          "the router's groups do not fit the experts");
}

void Routing::choose(const Kernels& kernels, const float* logits, int experts, int* chosen,
                     float* weights) const {
  float scores[kMaxExperts], ranking[kMaxExperts];
  if (sigmoid) {
    kernels.activate(logits, Function::sigmoid, experts, scores);
  } else {
    const float sum = kernels.exponentiate(logits, experts, kernels.maximum(logits, experts), 1,
                                           scores);
    kernels.scale(scores, 1 / sum, experts, scores);
  }
  for (int expert = 0; expert < experts; ++expert) {
    const float score = scores[expert] + (bias.empty() ? 0 : bias[expert]);
    ranking[expert] = std::isnan(score) ? INFINITY : score;  // chosen, so that it shows
  }
  if (top_groups < groups) keep_best_groups(ranking, experts / groups, groups, top_groups);
  find_largest(ranking, experts, top_k, chosen);

  float total = 1e-20f;
  for (int rank = 0; rank < top_k; ++rank) total += scores[chosen[rank]];
  for (int rank = 0; rank < top_k; ++rank) {
    const int expert = chosen[rank];
    weights[rank] = scores[expert] / (normalize ? total : 1) * (scales.empty() ? 1 : scales[expert]);
  }
}

}  // namespace tercet
