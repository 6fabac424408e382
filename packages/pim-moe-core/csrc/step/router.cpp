// From a router's logits to each token's experts and their weights, with no sort.
#include <algorithm>
#include <cmath>
#include <limits>

#include "operations.h"

namespace pim {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The best of all that it is offered, best first. As in torch.topk, NaN is the largest.
struct Best {
  int64_t* ids;
  float* keys;
  int room, count = 0;

  void offer(int id, float given) {
    const float key = std::isnan(given) ? kInfinity : given;
    if (count == room && key <= keys[room - 1]) return;
    int at = count < room ? count++ : room - 1;
    for (; at > 0 && keys[at - 1] < key; --at) ids[at] = ids[at - 1], keys[at] = keys[at - 1];
    ids[at] = id, keys[at] = key;
  }
};

}  // namespace

void Choose::run(Pass& pass) const {
  constexpr int kCostOfExpert = 16;
  const int experts = logits.width, top_k = ids.width, size = experts / groups;
  const std::vector<float> biases = widened(bias, experts);
  pass.for_each_token(kCostOfExpert * experts, [&](int64_t token) {
    float* scores = pass.at<float>(logits, token);
    for (int id = 0; id < experts && sigmoid; ++id) scores[id] = 1 / (1 + std::exp(-scores[id]));
    const auto offer_group = [&](Best& best, int group) {
      for (int id = group * size; id < (group + 1) * size; ++id)
        best.offer(id, scores[id] + (bias.at ? biases[id] : 0));
    };

    int64_t kept[kMostGroups], pair[2];
    float keys[kMostGroups], two[2];
    Best best_groups{kept, keys, kept_groups};
    for (int group = 0; group < groups; ++group) {
      Best best{pair, two, 2};
      if (kept_groups < groups) offer_group(best, group);
      best_groups.offer(group, best.count ? two[0] + two[1] : 0);
    }
    Best best{pass.at<int64_t>(ids, token), pass.at<float>(weights, token), top_k};
    for (int i = 0; i < kept_groups; ++i) offer_group(best, kept[i]);

    const float top = scores[best.ids[0]];
    const auto weight = [&](int id) { return sigmoid ? scores[id] : std::exp(scores[id] - top); };
    float total = 0;
    for (int slot = 0; slot < top_k; ++slot) total += best.keys[slot] = weight(best.ids[slot]);
    if (!normalizes) {
      total = sigmoid;
      for (int id = 0; id < experts && !sigmoid; ++id) total += weight(id);
    }
    for (int slot = 0; slot < top_k; ++slot) best.keys[slot] = best.keys[slot] / (total + 1e-20f) * scale;
  });
}

}  // namespace pim
