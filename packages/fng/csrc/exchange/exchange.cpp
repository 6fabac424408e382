#include "exchange.h"

namespace fng {
namespace {

constexpr int64_t kVariantStep = 1 << 20;  // Exchange.VARIANT_STEP

std::string describe(const Header& header) {
  const int64_t layer = header.subject;
  switch (header.phase) {
    case Phase::kDispatch:
      if (layer == kConfirmation) return "ends a call in step";
      if (layer >= kVariantStep) {
        return "runs variant " + std::to_string(layer / kVariantStep) + " of layer " +
               std::to_string(layer % kVariantStep) + " in step";
      }
      return layer < 0 ? "dispatches" : "runs layer " + std::to_string(layer) + " in step";
    case Phase::kCombine:
      return "combines";
    case Phase::kDispatchBackward:
      return "is in the backward pass of a dispatch";
    case Phase::kCombineBackward:
      return "is in the backward pass of a combine";
    default:
      return "shares values with all ranks, as a gradient sync or a save does";
  }
}

std::string describe(Cargo cargo) {
  const std::string dtype = cargo.dtype == DType::kFloat32    ? "float32"
                            : cargo.dtype == DType::kBFloat16 ? "bfloat16"
                                                              : "float16";
  if (!cargo.rows) return "sends gradients for the routing weights alone";
  return "sends " + dtype + " rows" + (cargo.weights ? " and gradients for the routing weights" : "");
}

}  // namespace

Exchange::Exchange(std::shared_ptr<Grid> grid, Layout layout, uint64_t base, std::vector<int> owners,
                   std::vector<int64_t> local_keys)
    : grid_(std::move(grid)),
      rank_(grid_->rank()),
      ranks_(grid_->ranks()),
      layout_(layout),
      local_keys_(std::move(local_keys)),
      spans_(*grid_, base),
      regions_(*grid_, spans_, layout, base + Spans::bytes_for(ranks_)),
      end_(base + bytes_for(layout, ranks_)) {
  grid_->check_range(base, bytes_for(layout, ranks_));
  reroute(std::move(owners));
  counters_.sent_per_rank.resize(ranks_);
  counters_.sent_per_key.resize(owners_.size());
  counters_.received_per_key.resize(owners_.size());
}

void Exchange::reroute(std::vector<int> owners) {
  bool valid = owners.size() == local_keys_.size();
  for (size_t key = 0; valid && key < owners.size(); ++key)
    valid = 0 <= owners[key] && owners[key] < ranks_ &&
            (owners[key] == rank_ ? local_keys_[key] >= 0 : local_keys_[key] < 0 || grid_->survives());
  if (!valid)
    throw std::invalid_argument(
        "owners and local_keys disagree. Give each key a rank, and a local key only on that rank.");
  const std::lock_guard lock(tables_);
  owners_ = std::move(owners);
}

void Exchange::relocate(std::vector<int> owners, std::vector<int64_t> local_keys) {
  if (local_keys.size() != local_keys_.size())
    throw std::invalid_argument("The number of keys is fixed. Pass a local key for each.");
  local_keys_.swap(local_keys);
  try {
    reroute(std::move(owners));
  } catch (...) {
    local_keys_.swap(local_keys);
    throw;
  }
}

void Exchange::reformat(int64_t width, int64_t keys_per_row, DType dtype, int64_t per_rank) {
  Layout layout{width, keys_per_row, dtype, 0};
  regions_.reformat(layout);
  layout_ = layout;
  if (std::ssize(owners_) == per_rank * ranks_) return;
  owners_.clear();
  local_keys_.clear();
  for (int64_t key = 0; key < per_rank * ranks_; ++key) {
    owners_.push_back(key / per_rank);
    local_keys_.push_back(key / per_rank == rank_ ? key % per_rank : -1);
  }
  counters_.sent_per_key.assign(owners_.size(), 0);
  counters_.received_per_key.assign(owners_.size(), 0);
}

Error Exchange::out_of_step(int peer, const std::string& it_does, const std::string& we_do) const {
  return Error(Fault::kOutOfStep,
               rank_name(peer) + " " + it_does + ", while rank " + std::to_string(rank_) + " " + we_do +
                   ". Make the same calls in the same order on every rank. Ranks may differ only when all are "
                   "serving: in generate, or in eval mode under torch.no_grad(), and without max_tokens.");
}

Error Exchange::in_step_alone(int peer) const {
  return out_of_step(peer, describe(regions_.header(peer)), "makes a serving call");
}

Error Exchange::garbled(int peer) const {
  return Error(Fault::kFabricError, rank_name(peer) +
                                        " sent a chunk that does not fit its exchange. Check that "
                                        "nothing else writes to this part of the heap.");
}

// Throws unless the peer's header is the counterpart of `ours`.
Header Exchange::read_header(int peer, const Header& ours) const {
  const Header header = regions_.header(peer);
  if (header.span != spans_.span() || header.index != spans_.index() || header.chunks < 0 ||
      header.chunks > INT32_MAX || header.phase > Phase::kAddUp)
    throw garbled(peer);
  if (header.phase != ours.phase || (ours.phase == Phase::kDispatch && header.subject != ours.subject))
    throw out_of_step(peer, describe(header), describe(ours));
  if (header.cargo != ours.cargo) throw out_of_step(peer, describe(header.cargo), describe(ours.cargo));
  return header;
}

// The same, for an exchange that follows a dispatch's shipment and must bring `count` rows.
void Exchange::read_reply(int peer, const Header& ours, int64_t count, Shipment& shipment) const {
  const Header header = read_header(peer, ours);
  if (header.count != count || (header.subject && ours.subject && header.subject != ours.subject))
    throw out_of_step(peer, describe(header) + " with one batch", describe(ours) + " with another");
  shipment.chunks = std::max(shipment.chunks, header.chunks);
}

void Exchange::await(const std::function<int()>& pending, std::string_view what) {
  grid_->wait(
      [&] {
        spans_.notice_losses();
        return pending();
      },
      what);
}

void Exchange::await_headers(std::string_view what) {
  regions_.flush();
  int voter = Grid::kNobody;
  await(
      [&] {
        if (spans_.lacks_member()) return Grid::kNobody;
        int missing = Grid::kNobody;
        for_each_peer([&](int peer) {
          // A header is written before its sender's vote, so it is looked for after it.
          const bool voted = spans_.voted(peer);
          if (regions_.arrived(peer)) return;
          missing = peer;
          if (voted) voter = peer;
        });
        return voter == Grid::kNobody ? missing : Grid::kNobody;
      },
      what);
  if (spans_.lacks_member()) drop_span();
  if (voter == Grid::kNobody) {
    for_each_peer([&](int peer) {
      if (grid_->survives() && regions_.header(peer).history != spans_.history().folded()) drop_span();
    });
    return;
  }
  if (const auto no = spans_.refusal(voter)) {
    if (no->fault == Fault::kRankLost) drop_span();
    spans_.vote_no(Fault::kStepAborted, no->text());
    throw aborted(no->text());
  }
  throw out_of_step(voter, "has ended its calls in step", "makes another");
}

// One that goes on in step where this rank has voted yes. After a no, it will find that by itself.
int Exchange::busy_peer() const {
  int busy = Grid::kNobody;
  for_each_peer([&](int peer) {
    if (!spans_.voted_no() && regions_.arrived(peer) && !spans_.voted(peer)) busy = peer;
  });
  return busy;
}

int Exchange::awaited_voter() const { return busy_peer() == Grid::kNobody ? spans_.laggard() : Grid::kNobody; }

void Exchange::await_votes() {
  // A peer that has voted may be tearing its header, so that is read before the vote is looked for again.
  do {
    await([&] { return awaited_voter(); }, "end its calls in step");
    if (const int busy = busy_peer(); busy != Grid::kNobody) {
      const Header header = regions_.header(busy);
      if (!spans_.voted(busy)) throw out_of_step(busy, describe(header), "has ended its calls in step");
    }
  } while (spans_.laggard() != Grid::kNobody);
}

}  // namespace fng
