#include "liveness.h"

#include <pthread.h>

#include <algorithm>
#include <bit>
#include <set>
#include <utility>

namespace fng {

Liveness::Liveness(Heap& heap, const Links& links, int rank, const Patience& patience, const std::vector<int>& absent)
    : heap_(heap),
      links_(links),
      rank_(rank),
      ranks_(links.size()),
      words_((ranks_ + 63) / 64),
      base_(heap.size() - bytes_for(ranks_)),
      peer_timeout_(patience.peer_timeout),
      survive_(patience.survive),
      untold_(ranks_) {
  for (const int each : absent) {
    lost_[each / 64] |= uint64_t{1} << each % 64;
    reasons_ += rank_name(each) + " has not come back. ";
  }
  losses_ = absent.size();
  if (ranks_ == 1) return;
  thread_ = std::thread([this] { beat(); });
  pthread_setname_np(thread_.native_handle(), "fng-heartbeat");
}

Liveness::~Liveness() {
  close();
  if (thread_.joinable()) thread_.join();
}

// What a lost rank says no longer counts.
bool Liveness::has_news(int source) const {
  if (is_lost(source)) return false;
  for (int word = 0; word < words_; ++word)
    if (const uint64_t named = heap_.load(mask_word(source, word)))
      if (named & ~lost_[word].load(std::memory_order_relaxed) || ends_job(source)) return true;
  return false;
}

bool Liveness::troubled() const {
  for (int source = 0; source < ranks_; ++source)
    if (has_news(source)) return true;
  return ended();
}

void Liveness::check() {
  if (!troubled()) return;
  std::lock_guard lock(mutex_);
  adopt();
  if (error_) throw *error_;
}

Error Liveness::loss() {
  std::lock_guard lock(mutex_);
  adopt();
  if (error_ && !error_->ranks.empty()) return *error_;
  Error error(Fault::kRankLost, reasons_);
  for (int rank = 0; rank < ranks_; ++rank)
    if (is_lost(rank)) error.ranks.push_back(rank);
  return error;
}

bool Liveness::has_majority() const {
  int live = 0, possible = 0;
  for (int rank = 0; rank < ranks_; ++rank) {
    const bool lost = is_lost(rank);
    live += !lost;
    const std::vector<int> named = named_by(rank);
    const bool stopped = std::ranges::count(named, rank) || (lost && !cut_[rank] && links_[rank]->exited());
    // One that counted this rank as lost may have gone on, and ended in good order.
    possible += !lost || !stopped || std::ranges::count(named, rank_);
  }
  return majority_waived_ || 2 * live > possible;
}

void Liveness::expel(int peer, const std::string& reason) {
  if (peer < 0 || peer >= ranks_ || peer == rank_) throw std::invalid_argument("Name another rank of the job.");
  std::lock_guard lock(mutex_);
  adopt();
  if (!error_ && !is_lost(peer)) lose({peer}, reason);
}

void Liveness::cut(int peer) {
  links_.at(peer)->cut();
  cut_[peer] = true;
}

std::vector<int> Liveness::lost() { return loss().ranks; }

void Liveness::close() {
  std::lock_guard lock(mutex_);
  if (error_) return;
  for (const auto& link : links_) link->signal(slot(rank_) + offsetof(Slot, closed), 1, Urgency::kNotice);
  end(Error(Fault::kFabricError, rank_name(rank_) + " has closed its connections. Connect again to go on."));
}

void Liveness::leave(Fault fault, const std::string& reason, bool ends_job) {
  std::lock_guard lock(mutex_);
  adopt();
  if (error_) return;
  const Error error(fault, reason, {rank_});
  publish(error, ends_job || fault == Fault::kOutOfStep);
  end(error);
}

void Liveness::end_job(const std::string& why) {
  const Error known = loss();
  std::lock_guard lock(mutex_);
  if (!error_) {
    const Error error(Fault::kRankLost, known.what() + why, known.ranks);
    publish(error, true);
    end(error);
  }
  throw *error_;
}

std::vector<int> Liveness::named_by(int source) const {
  std::vector<int> named;
  for (int word = 0; word < words_; ++word)
    for (uint64_t bits = heap_.load(mask_word(source, word)); bits; bits &= bits - 1) {
      const int rank = 64 * word + std::countr_zero(bits);
      // Only a damaged mask names a rank that does not exist.
      named.push_back(rank < ranks_ ? rank : source);
    }
  return named;
}

Note Liveness::note_of(int source) const {
  Note note;
  std::memcpy(&note, heap_.data() + slot(source) + offsetof(Slot, note), sizeof note);
  return note;
}

void Liveness::adopt() {
  std::set<int> named;
  std::optional<Note> note;
  for (int source = 0; source < ranks_ && !error_; ++source) {
    if (!has_news(source)) continue;
    const bool fatal = !survive_ || ends_job(source);
    const std::vector<int> ranks = named_by(source);
    if (fatal || std::ranges::count(ranks, rank_)) {
      named.insert(ranks.begin(), ranks.end());
      if (!note) note = note_of(source);
    } else {
      lose(ranks, note_of(source).text());
    }
  }
  if (!note) return;
  if (named.contains(rank_))  // the others have gone on without this rank, which must stay silent
    return end(Error(Fault::kRankLost, "The others count this rank as lost. " + note->text(), {rank_}));
  const Error error(note->fault == Fault::kOutOfStep ? note->fault : Fault::kRankLost, note->text(),
                    {named.begin(), named.end()});
  publish(error, true);
  end(error);
}

void Liveness::lose(const std::vector<int>& ranks, const std::string& reason) {
  if (!survive_) {
    const Error error(Fault::kRankLost, reason + "Start the job again.", ranks);
    publish(error, true);
    return end(error);
  }
  if (reasons_.find(reason) == std::string::npos) reasons_ += reason + (reason.ends_with(' ') ? "" : " ");
  publish(Error(Fault::kRankLost, reason, ranks), false);
  for (const int rank : ranks) {
    if (is_lost(rank)) continue;
    // Or this rank could overwrite what a paused one is reading.
    links_[rank]->cut();
    lost_[rank / 64] |= uint64_t{1} << rank % 64;
    ++losses_;
  }
  heap_.wake();
}

// The newly lost ranks get the mask too, in case they were only paused.
void Liveness::publish(const Error& error, bool ends_job) {
  told_.note = Note(error.fault, error.what());
  told_.ends_job = ends_job;
  for (const int rank : error.ranks) told_.mask[rank / 64] |= uint64_t{1} << rank % 64;
  for (int peer = 0; peer < ranks_; ++peer)
    if (peer != rank_) tell(peer);
}

void Liveness::tell(int peer) {
  Link& link = *links_[peer];
  const uint64_t at = slot(rank_);
  bool whole = link.put(at + offsetof(Slot, note), &told_.note, sizeof(Note), Urgency::kNotice) == sizeof(Note);
  // Before the mask, since a peer stops listening to a rank that names itself.
  whole &= link.signal(at + offsetof(Slot, ends_job), told_.ends_job, Urgency::kNotice);
  for (int word = 0; word < words_; ++word)
    whole &= link.signal(mask_word(rank_, word), told_.mask[word], Urgency::kNotice);
  untold_[peer] = !whole;
}

void Liveness::end(const Error& error) {
  error_ = error;
  ended_.store(true, std::memory_order_release);
  on_end_.notify_all();
  heap_.wake();
}

void Liveness::beat() {
  const Seconds tick = std::min(peer_timeout_ / 8, Seconds(0.05));
  std::vector<uint64_t> beats(ranks_);
  std::vector<Seconds> silence(ranks_);
  auto before = Clock::now();
  std::unique_lock lock(mutex_);
  for (uint64_t count = 1; !error_; ++count) {
    const auto now = Clock::now();
    // After a pause of this rank's own, nobody else is to blame for the silence.
    const Seconds passed = std::min<Seconds>(now - before, 2 * tick);
    before = now;

    std::vector<int> lost;
    std::string reason;
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_ || closed(peer) || is_lost(peer)) continue;
      if (untold_[peer]) tell(peer);
      links_[peer]->signal(slot(rank_) + offsetof(Slot, beat), count, Urgency::kBeat);
      const uint64_t seen = heap_.load(slot(peer) + offsetof(Slot, beat));
      silence[peer] = std::exchange(beats[peer], seen) == seen ? silence[peer] + passed : Seconds(0);
      const auto failure = links_[peer]->failure();
      // A farewell is written before the exit, so it is read after it.
      if (!(failure || silence[peer] > peer_timeout_) || closed(peer)) continue;
      lost.push_back(peer);
      reason += rank_name(peer) + " is lost: " +
                (failure ? *failure + ". See its output for the cause. "
                         : "it sent no heartbeat for " + seconds_text(peer_timeout_.count()) +
                               ". If it was only paused, raise peer_timeout. ");
    }
    // A peer that exited because of another's loss has named that one first.
    adopt();
    if (!error_ && !std::ranges::all_of(lost, [&](int rank) { return is_lost(rank); })) lose(lost, reason);
    on_end_.wait_for(lock, tick, [&] { return error_.has_value(); });
  }
}

}  // namespace fng
