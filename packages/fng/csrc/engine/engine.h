// Serving by requests. docs/protocol.md gives the rules, which the models in protocol/ check.
//
// asking.cpp is the side of a token's owner, and answering.cpp that of the rank with its experts. waiting.cpp has the
// waits, in which a rank answers, and the votes. deadlock.cpp ends those that never would. calls.cpp begins and ends
// calls and services.
//
// An exception that is no Error counts as an interrupt. It may come out of any wait or any call of the host, and
// leaves the engine so that a later call takes up what this rank still owes.
#pragma once

#include <pthread.h>

#include <list>

#include "../exchange/exchange.h"
#include "deputy.h"
#include "gate.h"
#include "host.h"
#include "slots.h"

namespace fng {

class Engine;
using Engines = std::vector<std::shared_ptr<Engine>>;

// One thread's outermost use of an engine, while it lasts.
struct Visit {
  Engine* engine;
  std::thread::id thread;
  Gate::Pass pass = Gate::Pass::kAlone;
  bool serving = false;
  bool is_service = false;
  uint64_t turn = 0;  // tells it from all others in the process
  Engines siblings;   // the other engines of this rank, which it may serve too
};

class Engine : public std::enable_shared_from_this<Engine> {
 public:
  static uint64_t bytes_for(const Layout& layout, int ranks) {
    return Exchange::bytes_for(layout, ranks) + Slots::bytes_for(ranks);
  }

  // Its slots lie behind the exchange's regions. Engines of one rank whose peers are the same processes are siblings,
  // and have one `family`. `id` tells an engine from its siblings, and is the same on all ranks.
  static std::shared_ptr<Engine> make(std::shared_ptr<Exchange> exchange, std::unique_ptr<Host> host, uint64_t family,
                                      uint64_t id);
  ~Engine();

  // A call, which inside another of this thread's takes that one's mode.
  class Call {
   public:
    Call(std::shared_ptr<Engine> engine, bool serving) : engine_(std::move(engine)), serving_(serving) {}
    Call(const Call&) = delete;
    ~Call() { drop(); }

    // Returns whether it serves.
    bool begin();
    // Outside a service, it waits until all ranks have ended theirs.
    void end();
    // Waits for nothing. The rank's next call does what is left.
    void interrupt();
    // Casts no vote, and waits only for the deputy.
    void drop();
    bool is_outermost() const { return visit_ != nullptr; }

   private:
    friend Engine;
    void enter();
    bool owes_a_vote() const;

    const std::shared_ptr<Engine> engine_;
    const bool serving_;
    std::unique_ptr<Visit> visit_;  // only while it is the outermost
    bool keeps_claim_ = false;
  };

  // Tokens whose rows are on their way. It holds their slots.
  class Chunk;
  struct Rows {
    Source source;
    uint64_t layer, variant;
    int64_t spare_key = -1;  // marks an unused slot, as -1 does
  };

  // These need a serving call. `submit` sends as many tokens from `first` on as fit, to the ranks of their keys alone.
  Chunk submit(const Rows& rows, int64_t first);
  // Computes this rank's share, and writes the tokens' sums into `out`. Returns the first token that still lacks its
  // sum: after a loss or a refusal, that is the chunk's own first.
  int64_t wait(Chunk chunk, std::byte* out);
  // Both, until all tokens have their sums.
  void request(const Rows& rows, std::byte* out);
  // A message that is not rows. There is no answer if the peer refuses or is lost.
  std::optional<std::string> ask(int peer, const std::string& question);

  // Answers until all ranks are in `serve` or closing. Returns false if nobody is left to bring work.
  // `first` may make requests before that.
  bool serve(const std::function<void()>& first = {});
  // Answers for all of these until all ranks are closing them.
  static void close(const Engines& engines);

  // Once all ranks do the same or are in `serve`, a thread answers, and calls wait for no other rank's.
  void start_service();
  // It ends once no call is under way. The rank then owes a `serve`.
  void end_service();
  // At once, for a rank that has left the job or closed. It returns when nothing is computed any more.
  void stop();
  bool is_stopped() const { return stopped_; }

  // A thread that waits for work calls the first once, and the second again and again. That leaves the job and throws
  // if `peer` waits for this thread in another engine, and both have done so for the step timeout.
  static void begin_wait();
  void break_deadlock(int peer);
  // The thread of the latest call, as pthread_self gives it.
  uint64_t keeper() const { return keeper_; }
  void set_keeper(uint64_t thread) { keeper_ = thread; }
  // Whether that thread is in a call, in a service, or in a loop of `serve` that goes on.
  bool is_claimed() const { return claimed_; }
  void set_claimed(bool claimed) { claimed_ = claimed; }

  // From any thread: every layer goes to the host until it next prepares.
  void bypass();
  // The next request has the host route round all losses again.
  void forget_losses() { routed_losses_ = -1; }
  // The host has rerouted for one call only.
  void note_detour() { detoured_ = true; }
  // Of this thread's call: nothing if there is none, and else whether it serves.
  std::optional<bool> mode() const;

  const Layout& layout() const { return exchange_->layout(); }
  Grid& grid() const { return grid_; }

 private:
  struct Family;
  struct Families;
  // Batches share a call of a native handler only while reading the weights is most of their time.
  static constexpr int64_t kMostSharedRows = 64, kMostSharers = 32;
  // What this rank has to vote for, in rising order.
  enum class Goal { kNone, kCall, kService, kServe, kClose };
  struct Lane {
    std::atomic<uint64_t> sent = 0;
    bool held = false;   // by a thread that has not read its answer yet
    uint64_t taken = 0;  // the peer's latest request that this rank has answered
  };
  // Keeps two threads from computing at once, since each would use all cores. It also guards the device's moves.
  class Computing;
  // Holds a sibling's gate, if that is free and no other thread has used it since this one.
  class Loan;
  // The rows for one layer that one call of a handler gets.
  struct Piece {
    int rank;
    Source labels;  // in host memory, with the keys that travel
    const std::byte* rows;
    std::span<const int64_t> tokens;  // those of `rows`. If it is empty, they are the first ones
  };

  Engine(std::shared_ptr<Exchange> exchange, std::unique_ptr<Host> host, std::shared_ptr<Family> family, uint64_t id);

  // calls.cpp
  Visit* visit() const;
  const Visit& serving_visit() const;
  Engines siblings() const;
  static Engines all();
  void check_usable() const;
  void take_up(const Visit& visit);
  void run_service();
  Deputy::Seat seat_for(const Visit& visit);
  bool stand_in(uint64_t turn);
  template <class Body>
  auto or_leave(Body body);

  // asking.cpp
  void hold(const Visit& visit, std::vector<int> peers, Chunk& chunk);
  void release(const std::vector<int>& peers);
  bool is_quiet(int peer) const;
  void post_request(int peer, Letter letter);
  void await_answers(const Visit& visit, const std::vector<int>& peers);
  std::optional<Letter> answer_of(int peer, Kind kind) const;
  Host::Sums compute_own(const Visit& visit, const Chunk& chunk, const Piece& own);
  void follow_losses();
  void show_progress();

  // answering.cpp
  void prepare(uint64_t turn);
  void unprepare(uint64_t turn);
  bool may_answer() const;
  bool asks(int peer, const Engine* waiter) const;
  bool answer_all(const Engine* waiter, uint64_t turn, bool exact);
  Letter request_of(int peer) const;
  bool is_native(Source labels, uint64_t layer, uint64_t variant);
  std::vector<int> alike(const Engine* waiter, uint64_t layer, uint64_t variant, bool exact);
  Host::Sums answer_rows(std::span<const int> peers, const Piece* own, uint64_t layer, uint64_t variant, bool exact);
  void answer_bytes(int peer, const Letter& letter);
  void post_answer(int peer, Letter letter);
  Host::Sums compute(std::span<const Piece> pieces, uint64_t layer, uint64_t variant, bool exact);

  // waiting.cpp
  uint64_t stamp() const;
  void post_stamps();
  void await(const Visit& visit, const std::function<int()>& pending, std::string_view what, Waiting waiting);
  bool has_work(const Visit& visit) const;
  bool work(const Visit& visit);
  int intruder() const;
  bool is_open() const { return goal_ != Goal::kNone || mode(); }
  bool steps_for(const Engine& waiter) const;
  void aim_at(Goal goal);
  bool is_in_step() const;
  int blocker() const;
  void step();
  void pursue(const Visit& visit);

  // deadlock.cpp
  static uint64_t this_thread() { return pthread_self(); }
  bool is_look_due() const;
  void post_absence(const Absence& absence);

  const std::shared_ptr<Exchange> exchange_;
  const std::unique_ptr<Host> host_;
  const std::shared_ptr<Family> family_;
  const uint64_t id_;
  Grid& grid_;
  Liveness& liveness_;
  Spans& spans_;
  Regions& regions_;
  const int rank_, ranks_, process_;
  Slots slots_;
  Gate gate_;
  std::vector<Lane> lanes_;

  // These belong to whoever is alone behind the gate, or to its deputy, or to the service's thread.
  Goal goal_ = Goal::kNone, next_goal_ = Goal::kNone;
  bool cast_ = false;                         // the vote for `goal_`
  std::optional<Error> unreported_;           // of a span in step that ended while a sibling waited
  std::vector<Seconds> own_seconds_;          // by layer, what this rank's own share took last
  bool had_work_ = true, was_alone_ = false;  // since the last `serve`, and in it

  mutable std::mutex mutex_;  // for the lanes' `held`, `contenders_` and `handlers_`
  int contenders_ = 0;
  Host::Handlers handlers_;
  uint64_t bypasses_ = 0;
  std::atomic<uint64_t> prepared_for_ = 0;
  std::atomic<int> routed_losses_ = 0;
  std::atomic<Clock::time_point> shown_at_ = Clock::now();
  std::atomic<std::thread::id> user_ = std::this_thread::get_id();  // that of the latest call
  std::atomic<uint64_t> keeper_ = this_thread();
  std::atomic<bool> claimed_ = false, detoured_ = false, stopped_ = false;

  std::mutex computing_;
  std::atomic<std::thread::id> computer_;
  std::atomic<int> queued_ = 0;

  std::mutex posting_stamps_;
  Stamps stamps_{};

  std::mutex service_mutex_;
  std::thread service_;
  Deputy deputy_{[this](uint64_t turn) { return stand_in(turn); }};  // last, so that it stops first
};

class Engine::Chunk {
 public:
  Chunk(Engine& engine, const Rows& rows, int64_t first) : engine_(engine), rows_(rows), first_(first), end_(first) {}
  Chunk(Chunk&&) = default;
  ~Chunk() { engine_.release(held_); }

 private:
  friend Engine;
  // The tokens for one rank, with only those keys that are meant for it.
  struct Share {
    int rank;
    std::vector<int64_t> tokens, keys;
    std::vector<float> weights;
  };

  void plan(std::span<const int> owners, Counters& counters);

  Engine& engine_;
  Rows rows_;
  int64_t first_, end_;
  std::vector<Share> shares_;  // by rising rank
  std::vector<int> held_;
};

class Engine::Computing {
 public:
  // Callers go before the service's thread, or a stream of requests could keep them out.
  explicit Computing(Engine& engine, bool is_caller = true) : engine_(engine) {
    while (!is_caller && engine.queued_ > 0) std::this_thread::yield();
    ++engine.queued_;
    engine.computing_.lock();
    --engine.queued_;
    engine.computer_ = std::this_thread::get_id();
  }
  Computing(const Computing&) = delete;
  ~Computing() {
    engine_.regions_.discard_moves();
    engine_.computer_ = std::thread::id();
    engine_.computing_.unlock();
  }

 private:
  Engine& engine_;
};

class Engine::Loan {
 public:
  explicit Loan(Engine& engine)
      : engine_(engine), held_(engine.computer_ != std::this_thread::get_id() && engine.gate_.try_alone()) {
    if (held_) seat_ = engine.deputy_.take_seat();
  }
  Loan(const Loan&) = delete;
  ~Loan() {
    if (held_) seat_.unlock(), engine_.gate_.leave(Gate::Pass::kAlone);
  }
  // Another thread may be about to change the weights, or to make the call for which this one would vote.
  explicit operator bool() const {
    return held_ && engine_.user_ == std::this_thread::get_id() && !engine_.liveness_.ended() &&
           engine_.mode() != false;
  }

 private:
  Engine& engine_;
  const bool held_;
  Deputy::Seat seat_;
};

// No later call could take up what has failed with an Error, so the peers are told at once.
template <class Body>
auto Engine::or_leave(Body body) {
  try {
    return body();
  } catch (const Error& error) {
    // A rank that is alone keeps nobody waiting, and can simply make its next call.
    if (!error.ends_only_span && ranks_ > 1) liveness_.leave(error.fault, error.what());
    throw;
  }
}

}  // namespace fng
