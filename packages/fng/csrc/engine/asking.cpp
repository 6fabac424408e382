// The side of a token's owner.
#include "engine.h"

namespace fng {

constexpr Seconds kLongestLinger{5e-3};

// It stops at the token that fills a slot. Its cost does not grow with the ranks that get nothing.
void Engine::Chunk::plan(std::span<const int> owners, Counters& counters) {
  const Source& source = rows_.source;
  const int64_t width = engine_.layout().keys_per_row, capacity = engine_.layout().capacity;
  for (bool full = false; !full && end_ < source.count; ++end_)
    for (int64_t slot = 0; slot < width; ++slot) {
      const int64_t key = source.keys[end_ * width + slot];
      if (key < 0 || key == rows_.spare_key) continue;
      const int rank = owners[key];
      auto share = std::ranges::lower_bound(shares_, rank, {}, &Share::rank);
      if (share == shares_.end() || share->rank != rank) share = shares_.insert(share, {rank, {}, {}, {}});
      if (share->tokens.empty() || share->tokens.back() != end_) {
        share->tokens.push_back(end_);
        share->keys.resize(share->keys.size() + width, -1);
        share->weights.resize(share->keys.size());
      }
      share->keys.end()[slot - width] = key;
      share->weights.end()[slot - width] = source.weights[end_ * width + slot];
      ++counters.sent_per_key[key];
      ++counters.sent_per_rank[rank];
      // A rank's own rows pass through no slot.
      full |= rank != engine_.rank_ && std::ssize(share->tokens) == capacity;
    }
}

bool Engine::is_quiet(int peer) const {
  return slots_.latest(peer, kAnswer) == lanes_[peer].sent || liveness_.is_lost(peer);
}

// All at once, so that two threads never hold what the other needs. A request that an interrupt has left behind keeps
// its slot until the answer comes.
void Engine::hold(const Visit& visit, std::vector<int> peers, Chunk& chunk) {
  bool contends = false;
  const auto in_the_way = [&] {
    const std::lock_guard lock(mutex_);
    if (peers.empty()) return Grid::kNobody;
    const auto busy = std::ranges::find_if(peers, [&](int peer) { return lanes_[peer].held || !is_quiet(peer); });
    if (busy != peers.end()) {
      contenders_ += !std::exchange(contends, true);
      return *busy;
    }
    for (const int peer : peers) lanes_[peer].held = true;
    chunk.held_.swap(peers);
    return Grid::kNobody;
  };
  if (in_the_way() == Grid::kNobody) return;
  const std::unique_ptr<Engine, void (*)(Engine*)> contending(this, [](Engine* self) {
    const std::lock_guard lock(self->mutex_);
    --self->contenders_;
  });
  await(visit, in_the_way, "answer a request", Waiting::kForAnswer);
}

void Engine::release(const std::vector<int>& peers) {
  if (peers.empty()) return;
  const std::lock_guard lock(mutex_);
  for (const int peer : peers) lanes_[peer].held = false;
  if (contenders_) grid_.wake();
}

void Engine::post_request(int peer, Letter letter) {
  letter.span = spans_.span();
  slots_.post(peer, kRequest, lanes_[peer].sent + 1, letter);
  ++lanes_[peer].sent;
}

void Engine::await_answers(const Visit& visit, const std::vector<int>& peers) {
  int deserter = Grid::kNobody;
  const auto pending = [&] {
    for (const int peer : peers) {
      if (is_quiet(peer)) continue;
      // It has given up a call in step where this rank serves, and now waits for this rank to do the same.
      if (spans_.refusal(peer)) deserter = peer;
      return deserter == Grid::kNobody ? peer : Grid::kNobody;
    }
    return Grid::kNobody;
  };
  await(visit, pending, "answer a request", Waiting::kForAnswer);
  if (deserter != Grid::kNobody)
    throw exchange_->out_of_step(deserter, "has ended its calls in step", "makes a serving call");
}

// None from a rank that is lost, whatever it has written.
std::optional<Letter> Engine::answer_of(int peer, Kind kind) const {
  if (liveness_.is_lost(peer)) return std::nullopt;
  const Letter letter = slots_.letter(peer, kAnswer);
  if (letter.kind != kind || letter.refuses < -1 || letter.refuses >= exchange_->num_keys() || letter.count < 0 ||
      (kind == Kind::kBytes && letter.count > regions_.most_bytes()))
    throw exchange_->garbled(peer);
  return letter;
}

void Engine::follow_losses() {
  liveness_.check();
  if (const int losses = liveness_.losses(); losses != routed_losses_) {
    host_->route({});
    routed_losses_ = losses;
  }
}

// So that a peer which only waits for this rank's vote does not take it for stuck.
void Engine::show_progress() {
  const auto now = Clock::now();
  if (now - shown_at_.load() < grid_.step_timeout() / 8) return;
  shown_at_ = now;
  for (int peer = 0; peer < ranks_; ++peer) slots_.post_progress(peer, now.time_since_epoch().count());
}

Engine::Chunk Engine::submit(const Rows& rows, int64_t first) {
  const Visit& visit = serving_visit();
  const Deputy::Seat seat = seat_for(visit);
  if (first == 0) check_keys(rows.source, layout().keys_per_row, exchange_->num_keys(), rows.spare_key);
  return or_leave([&] {
    follow_losses();
    show_progress();
    Chunk chunk(*this, rows, first);
    exchange_->with_tables([&](auto owners, auto, Counters& counters) { chunk.plan(owners, counters); });
    std::vector<int> peers;
    for (const Chunk::Share& share : chunk.shares_)
      if (share.rank != rank_) peers.push_back(share.rank);
    hold(visit, std::move(peers), chunk);
    post_stamps();

    std::optional<Computing> moving;
    if (regions_.device) moving.emplace(*this);
    const auto post = [&](const Chunk::Share& share) {
      post_request(share.rank, {Kind::kRows, std::ssize(share.tokens), 0, rows.layer, rows.variant});
    };
    uint64_t bytes = 0;
    for (const Chunk::Share& share : chunk.shares_) {
      if (share.rank == rank_) continue;
      const Source labels{nullptr, share.keys.data(), share.weights.data(), std::ssize(share.tokens)};
      bytes += regions_.put_keys(share.rank, kRequest, share.keys);
      bytes += regions_.put_run(share.rank, kRequest, labels, layout().dtype, 0, labels.count);
      bytes += regions_.put_tokens(share.rank, kRequest, {rows.source.rows, nullptr, nullptr, 0}, layout().dtype,
                                   share.tokens);
      if (!moving) post(share);
    }
    // A device's rows for all ranks go in one kernel.
    regions_.flush();
    for (const Chunk::Share& share : chunk.shares_)
      if (moving && share.rank != rank_) post(share);
    exchange_->with_tables([&](auto, auto, Counters& counters) { counters.bytes_sent += bytes; });
    return chunk;
  });
}

// Ranks that all decode reach a layer at about the same time, and can then read each expert once for all of them. This
// rank loses little by waiting for such a peer, whose answer cannot come before it has reached a layer itself.
Host::Sums Engine::compute_own(const Visit& visit, const Chunk& chunk, const Piece& own) {
  const uint64_t layer = chunk.rows_.layer, variant = chunk.rows_.variant;
  if (visit.pass == Gate::Pass::kGuest || own.labels.count > kMostSharedRows || !is_native(own.labels, layer, variant))
    return answer_rows({}, &own, layer, variant, true);
  if (own_seconds_.size() <= layer) own_seconds_.resize(layer + 1);
  const auto is_coming = [&](int peer) { return !spans_.voted(peer) && !is_quiet(peer) && !asks(peer, nullptr); };
  const auto deadline = Clock::now() + std::min(own_seconds_[layer] / 2, kLongestLinger);
  while (std::ranges::any_of(chunk.held_, is_coming) && Clock::now() < deadline)
    grid_.progress(), std::this_thread::yield();

  const std::vector<int> peers = alike(nullptr, layer, variant, true);
  const auto start = Clock::now();
  Host::Sums sums = answer_rows(peers, &own, layer, variant, true);
  own_seconds_[layer] = Clock::now() - start;
  // The refused key may be another's.
  return sums.refuses < 0 || peers.empty() ? sums : answer_rows({}, &own, layer, variant, true);
}

int64_t Engine::wait(Chunk chunk, std::byte* out) {
  const Visit& visit = serving_visit();
  const Deputy::Seat seat = seat_for(visit);
  const Rows& rows = chunk.rows_;
  return or_leave([&] {
    Refusals refusals;
    Host::Sums own;
    for (const Chunk::Share& share : chunk.shares_) {
      if (share.rank != rank_) continue;
      const Source labels{nullptr, share.keys.data(), share.weights.data(), std::ssize(share.tokens)};
      own = compute_own(visit, chunk, {rank_, labels, rows.source.rows, share.tokens});
      if (own.refuses >= 0) refusals.emplace_back(rank_, own.refuses);
    }
    await_answers(visit, chunk.held_);

    bool is_whole = true;
    for (const Chunk::Share& share : chunk.shares_) {
      if (share.rank == rank_) continue;
      const auto letter = answer_of(share.rank, Kind::kRows);
      if (letter && letter->count != std::ssize(share.tokens)) throw exchange_->garbled(share.rank);
      if (letter && letter->refuses >= 0) refusals.emplace_back(share.rank, letter->refuses);
      is_whole &= letter.has_value();
    }
    if (!refusals.empty()) host_->route(refusals);
    if (!is_whole || !refusals.empty()) return chunk.first_;

    std::optional<Computing> moving;
    if (regions_.device) moving.emplace(*this);
    std::vector<Addends> parts;
    for (const Chunk::Share& share : chunk.shares_) {
      const uint64_t bytes = share.tokens.size() * layout().row_bytes(layout().dtype);
      parts.push_back({share.tokens, share.rank == rank_ ? own.rows : regions_.rows(share.rank, kAnswer, bytes)});
    }
    regions_.add_up(parts, chunk.first_, chunk.end_, layout().dtype, out);
    return chunk.end_;
  });
}

void Engine::request(const Rows& rows, std::byte* out) {
  for (int64_t first = 0; first < rows.source.count;) first = wait(submit(rows, first), out);
}

std::optional<std::string> Engine::ask(int peer, const std::string& question) {
  const Visit& visit = serving_visit();
  const Deputy::Seat seat = seat_for(visit);
  if (peer < 0 || peer >= ranks_ || peer == rank_ || std::ssize(question) > regions_.most_bytes())
    throw std::invalid_argument("Ask another rank, in at most " + std::to_string(regions_.most_bytes()) + " bytes.");
  return or_leave([&]() -> std::optional<std::string> {
    liveness_.check();
    Chunk chunk(*this, {}, 0);
    hold(visit, {peer}, chunk);
    post_stamps();
    regions_.put_bytes(peer, kRequest, reinterpret_cast<const std::byte*>(question.data()), question.size());
    post_request(peer, {Kind::kBytes, std::ssize(question)});
    await_answers(visit, chunk.held_);
    const auto letter = answer_of(peer, Kind::kBytes);
    if (!letter || letter->refuses >= 0) return std::nullopt;
    return std::string(reinterpret_cast<const char*>(regions_.bytes(peer, kAnswer)), letter->count);
  });
}

}  // namespace fng
