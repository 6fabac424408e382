// The side of the rank that has a token's experts.
#include "engine.h"

namespace fng {
namespace {

// Not zeroed, since all of it is written before it is read.
std::shared_ptr<std::byte[]> new_bytes(uint64_t count) { return std::shared_ptr<std::byte[]>(new std::byte[count]); }

}  // namespace

void Engine::prepare(uint64_t turn) {
  const Computing computing(*this);
  std::unique_lock lock(mutex_);
  const uint64_t bypasses = bypasses_;
  lock.unlock();
  Host::Handlers handlers = host_->prepare();
  lock.lock();
  if (bypasses != bypasses_ || regions_.device) handlers.by_layer.clear();
  std::swap(handlers_, handlers);
  prepared_for_ = turn;
  lock.unlock();  // before the old ones go, which may take the host's own lock
}

// The handlers keep the weights alive, which the rank's own code may replace between its calls.
void Engine::unprepare(uint64_t turn) {
  Host::Handlers old;
  const std::lock_guard lock(mutex_);
  if (prepared_for_.compare_exchange_strong(turn, 0)) std::swap(handlers_, old);
}

void Engine::bypass() {
  const std::lock_guard lock(mutex_);
  ++bypasses_;
  handlers_.by_layer.clear();
}

bool Engine::may_answer() const { return !is_in_step(); }

// If this rank is in no call here, but waits in `waiter`, it answers only a peer that has not gone past that wait. Or
// the request could expect a change of weights that this rank is yet to make.
bool Engine::asks(int peer, const Engine* waiter) const {
  return slots_.latest(peer, kRequest) > lanes_[peer].taken && !liveness_.is_lost(peer) &&
         slots_.letter(peer, kRequest).span == spans_.span() && (!waiter || slots_.has_stamp(peer, waiter->stamp()));
}

Letter Engine::request_of(int peer) const {
  const Letter letter = slots_.letter(peer, kRequest);
  const int64_t most = letter.kind == Kind::kRows ? layout().capacity : regions_.most_bytes();
  if (letter.kind > Kind::kBytes || letter.count > most || letter.count < (letter.kind == Kind::kRows) ||
      slots_.latest(peer, kRequest) != lanes_[peer].taken + 1)
    throw exchange_->garbled(peer);
  return letter;
}

bool Engine::is_native(Source labels, uint64_t layer, uint64_t variant) {
  int64_t keys = 0;
  if (const std::lock_guard lock(mutex_); variant == 0 && layer < handlers_.by_layer.size())
    keys = handlers_.by_layer[layer].keys;
  bool fits = keys > 0;
  exchange_->with_tables([&](auto, std::span<const int64_t> local_keys, auto&) {
    for (const uint64_t key : std::span(labels.keys, fits ? labels.count * layout().keys_per_row : 0))
      fits &= key >= local_keys.size() || local_keys[key] < keys;
  });
  return fits;
}

// The peers whose waiting rows for this layer can share a call of its handler. Sums may depend a little on what else
// is in their batch. So if they must be `exact`, only a native handler will do, which keeps the batches apart.
std::vector<int> Engine::alike(const Engine* waiter, uint64_t layer, uint64_t variant, bool exact) {
  std::vector<int> peers;
  for (int peer = 0; peer < ranks_ && std::ssize(peers) < kMostSharers; ++peer) {
    if (!asks(peer, waiter)) continue;
    const Letter letter = request_of(peer);
    if (letter.kind != Kind::kRows || letter.layer != layer || letter.variant != variant) continue;
    if (!exact ||
        (letter.count <= kMostSharedRows && is_native(regions_.payload(peer, kRequest, letter.count), layer, variant)))
      peers.push_back(peer);
  }
  return peers;
}

bool Engine::answer_all(const Engine* waiter, uint64_t turn, bool exact) {
  bool answered = false;
  for (int step = 1; step < ranks_ && may_answer(); ++step) {
    const int peer = (rank_ + step) % ranks_;
    if (!asks(peer, waiter)) continue;
    if (prepared_for_ != turn) prepare(turn);
    answered = had_work_ = true;
    const Letter letter = request_of(peer);
    if (letter.kind == Kind::kBytes) {
      answer_bytes(peer, letter);
      continue;
    }
    std::vector<int> peers = alike(waiter, letter.layer, letter.variant, exact);
    if (!std::ranges::count(peers, peer)) peers = {peer};
    answer_rows(peers, nullptr, letter.layer, letter.variant, exact);
  }
  return answered;
}

// A request counts as taken only now. If an interrupt comes first, it is still there for the next wait.
void Engine::post_answer(int peer, Letter letter) {
  slots_.post(peer, kAnswer, lanes_[peer].taken + 1, letter);
  ++lanes_[peer].taken;
}

void Engine::answer_bytes(int peer, const Letter& letter) {
  std::optional<std::string> answer;
  {
    const Computing computing(*this);
    const auto* question = reinterpret_cast<const char*>(regions_.bytes(peer, kRequest));
    answer = host_->respond({question, size_t(letter.count)}, regions_.most_bytes());
  }
  if (!answer) return post_answer(peer, {.kind = Kind::kBytes, .refuses = 0});
  const int64_t count = std::min<int64_t>(answer->size(), regions_.most_bytes());
  regions_.put_bytes(peer, kAnswer, reinterpret_cast<const std::byte*>(answer->data()), count);
  post_answer(peer, {Kind::kBytes, count});
}

// The sums start with those of this rank's `own` rows, if it has any.
Host::Sums Engine::answer_rows(std::span<const int> peers, const Piece* own, uint64_t layer, uint64_t variant,
                               bool exact) {
  const uint64_t row_bytes = layout().row_bytes(layout().dtype);
  std::optional<Computing> computing(std::in_place, *this, /*is_caller=*/own != nullptr);
  std::vector<Piece> pieces;
  if (own) pieces.push_back(*own);
  for (const int peer : peers) {
    const int64_t count = request_of(peer).count;
    pieces.push_back(
        {peer, regions_.payload(peer, kRequest, count), regions_.rows(peer, kRequest, count * row_bytes), {}});
  }
  const Host::Sums sums = compute(pieces, layer, variant, exact);
  // A link may be slow to take the sums.
  if (!regions_.device) computing.reset();
  int64_t first = own ? own->labels.count : 0;
  for (const Piece& piece : std::span(pieces).last(peers.size())) {
    const int64_t count = piece.labels.count;
    if (sums.refuses < 0) {
      const uint64_t bytes =
          regions_.put_run(piece.rank, kAnswer, {sums.rows, nullptr, nullptr, 0}, layout().dtype, first, count);
      regions_.flush();
      exchange_->with_tables([&](auto, auto, Counters& counters) { counters.bytes_sent += bytes; });
    }
    first += count;
    // Those that did not name a refused key are computed again without the others.
    const std::span keys(piece.labels.keys, count * layout().keys_per_row);
    if (sums.refuses < 0 || pieces.size() == 1 || std::ranges::count(keys, sums.refuses))
      post_answer(piece.rank, {.kind = Kind::kRows, .count = count, .refuses = sums.refuses});
  }
  return sums;
}

Host::Sums Engine::compute(std::span<const Piece> pieces, uint64_t layer, uint64_t variant, bool exact) {
  const int64_t width = layout().keys_per_row, row_bytes = layout().row_bytes(layout().dtype);
  int64_t count = 0, highest = -1;
  std::vector<int64_t> ends, keys;
  for (const Piece& piece : pieces) ends.push_back(count += piece.labels.count);
  if (!exact) ends = {count};
  std::vector<float> weights;
  keys.reserve(count * width), weights.reserve(count * width);
  exchange_->with_tables([&](auto, std::span<const int64_t> local_keys, Counters& counters) {
    for (const Piece& piece : pieces) {
      weights.insert(weights.end(), piece.labels.weights, piece.labels.weights + piece.labels.count * width);
      for (const int64_t key : std::span(piece.labels.keys, piece.labels.count * width)) {
        // Passing over a key that is not here would leave its expert out of the sum.
        if (key < -1 || key >= std::ssize(local_keys) || (key >= 0 && local_keys[key] < 0))
          throw exchange_->garbled(piece.rank);
        highest = std::max(highest, keys.emplace_back(key < 0 ? -1 : local_keys[key]));
        if (key >= 0) ++counters.received_per_key[key];
      }
    }
  });
  const auto gather = [&](std::byte* to) {
    for (const Piece& piece : pieces) {
      regions_.copy_rows(to, piece.rows, piece.tokens, piece.labels.count, layout().dtype);
      to += piece.labels.count * row_bytes;
    }
    regions_.flush();
  };

  NativeHandler handler;
  if (const std::lock_guard lock(mutex_); variant == 0 && layer < handlers_.by_layer.size())
    handler = handlers_.by_layer[layer];
  if (!handler.function || highest >= handler.keys) {
    const Host::Room room = host_->room(count);
    std::ranges::copy(keys, room.target.keys), std::ranges::copy(weights, room.target.weights);
    gather(room.target.rows);
    return host_->compute(layer, variant, room);
  }

  const Piece& only = pieces[0];
  const bool in_place = pieces.size() == 1 && (only.tokens.empty() || only.tokens.back() - only.tokens[0] == count - 1);
  const auto memory = new_bytes((2 - in_place) * count * row_bytes);
  const std::byte* rows = memory.get() + count * row_bytes;
  if (in_place)
    rows = only.rows + (only.tokens.empty() ? 0 : only.tokens[0]) * row_bytes;
  else
    gather(memory.get() + count * row_bytes);
  if (const char* error = handler.function(handler.context, rows, keys.data(), weights.data(), ends.data(), ends.size(),
                                           width, memory.get()))
    throw Error(Fault::kFabricError,
                rank_name(rank_) + " cannot compute layer " + std::to_string(layer) + ": " + error);
  return {memory.get(), -1, memory};
}

}  // namespace fng
