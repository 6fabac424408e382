// The request slot and the answer slot that each pair of ranks has in each direction.
//
// A slot is a line for its letter, and for its payload one of the pair's two regions. Calls in step use those too, but
// never at the same time, since a rank votes only once it has all its answers.
#pragma once

#include <array>

#include "../exchange/regions.h"

namespace fng {

// The number is also that of the slot's region.
enum Way { kRequest, kAnswer };

enum class Kind : uint64_t { kRows, kBytes };

struct Letter {
  Kind kind;
  int64_t count = 0;  // of rows or bytes
  uint64_t span = 0, layer = 0, variant = 0;
  int64_t refuses = -1;  // in an answer: a key for which it has no sums, or for bytes any other number
};

// Where a rank stands in its other exchanges, as `Engine::stamp` gives it.
using Stamps = std::array<uint64_t, 16>;

// Says that the thread which should act here has been waiting in another engine for a long time.
struct Absence {
  uint64_t waits_in;  // that engine's id, plus the awaited rank
  uint64_t time;      // by its sender's clock. It only tells one from the next
};

class Slots {
 public:
  static constexpr uint64_t bytes_for(int ranks) { return ranks * sizeof(Lines); }

  Slots(Grid& grid, uint64_t base) : grid_(grid), base_(base) {}

  // The number of the latest letter from `peer`. They count from 1.
  uint64_t latest(int peer, Way way) const { return grid_.heap().load(at(peer, way) + offsetof(Line, signal)); }

  Letter letter(int peer, Way way) const {
    Letter letter;
    std::memcpy(&letter, grid_.heap().data() + at(peer, way), sizeof letter);
    return letter;
  }

  // After the payload. If it throws, the peer sees nothing.
  void post(int peer, Way way, uint64_t number, const Letter& letter) {
    const uint64_t line = at(grid_.rank(), way);
    grid_.put_at(peer, line, &letter, sizeof letter);
    grid_.signal_at(peer, line + offsetof(Line, signal), number);
  }

  // A rank that makes requests changes this now and then, also for the ranks that get none of them.
  void post_progress(int peer, uint64_t value) {
    grid_.signal_at(peer, at(grid_.rank(), kRequest) + offsetof(Line, news), value);
  }

  uint64_t progress_of_all() const {
    uint64_t sum = 0;
    for (int peer = 0; peer < grid_.ranks(); ++peer)
      sum += grid_.heap().load(at(peer, kRequest) + offsetof(Line, news));
    return sum;
  }

  // A rank that is in `serve` may sleep through the votes on a call, so the first call since the last one says so here.
  void post_call(int peer, uint64_t span) {
    grid_.signal_at(peer, at(grid_.rank(), kAnswer) + offsetof(Line, news), span);
  }

  bool has_called_since(int peer, uint64_t span) const {
    return grid_.heap().load(at(peer, kAnswer) + offsetof(Line, news)) >= span;
  }

  void post_stamp(int peer, size_t index, uint64_t stamp) {
    grid_.signal_at(peer, stamp_at(grid_.rank(), index), stamp);
  }

  bool has_stamp(int peer, uint64_t stamp) const {
    for (size_t index = 0; index < Stamps().size(); ++index)
      if (grid_.heap().load(stamp_at(peer, index)) == stamp) return true;
    return false;
  }

  void post_absence(int peer, const Absence& absence) {
    grid_.signal_at(peer, absence_at(grid_.rank()) + offsetof(Absence, waits_in), absence.waits_in);
    grid_.signal_at(peer, absence_at(grid_.rank()) + offsetof(Absence, time), absence.time);
  }

  Absence absence(int peer) const {
    const uint64_t time = grid_.heap().load(absence_at(peer) + offsetof(Absence, time));
    return {grid_.heap().load(absence_at(peer) + offsetof(Absence, waits_in)), time};
  }

 private:
  struct alignas(kLine) Line {
    Letter letter;
    uint64_t signal;
    uint64_t news;  // beside requests the progress, and beside answers the span of a call
  };
  struct Lines {
    Line ways[2];
    Stamps stamps;
    Absence absence;
  };

  uint64_t at(int source, Way way) const { return base_ + source * sizeof(Lines) + way * sizeof(Line); }
  uint64_t stamp_at(int source, size_t index) const {
    return at(source, kRequest) + offsetof(Lines, stamps) + 8 * index;
  }
  uint64_t absence_at(int source) const { return at(source, kRequest) + offsetof(Lines, absence); }

  Grid& grid_;
  const uint64_t base_;
};

}  // namespace fng
