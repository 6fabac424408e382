// How calls and services begin and end.
#include <pthread.h>
#include <unistd.h>

#include <map>

#include "engine.h"

namespace fng {
namespace {

constexpr Seconds kLonelyNap{0.05};

uint64_t next_turn() {
  static std::atomic<uint64_t> turns = 0;
  return ++turns;
}

Error misuse(const std::string& message) {
  Error error(Fault::kFabricError, message);
  error.ends_only_span = true;
  return error;
}

Error inside_a_call() { return misuse("Cannot serve or close inside another call. Wait until that has returned."); }

}  // namespace

struct Engine::Family {
  std::mutex mutex;
  std::vector<std::weak_ptr<Engine>> engines;
  std::vector<Visit*> visits;  // in the order in which they began
};

struct Engine::Families {
  std::mutex mutex;
  std::map<uint64_t, std::weak_ptr<Family>> known;

  // Never destroyed, since engines may outlive the statics. A forked child starts anew, as it may be locked.
  static Families& of_process() {
    static Families* families = new Families;
    static std::once_flag once;
    std::call_once(once, [] { pthread_atfork(nullptr, nullptr, [] { new (families) Families; }); });
    return *families;
  }
};

std::shared_ptr<Engine> Engine::make(std::shared_ptr<Exchange> exchange, std::unique_ptr<Host> host, uint64_t family,
                                     uint64_t id) {
  auto& [mutex, families] = Families::of_process();
  const std::lock_guard lock(mutex);
  std::erase_if(families, [](const auto& each) { return each.second.expired(); });
  auto shared = families[family].lock();
  if (!shared) families[family] = shared = std::make_shared<Family>();
  const std::shared_ptr<Engine> engine(new Engine(std::move(exchange), std::move(host), shared, id));
  const std::lock_guard family_lock(shared->mutex);
  std::erase_if(shared->engines, [](const auto& each) { return each.expired(); });
  // A rank that is alone keeps nobody waiting.
  if (engine->ranks_ > 1) shared->engines.push_back(engine);
  return engine;
}

Engine::Engine(std::shared_ptr<Exchange> exchange, std::unique_ptr<Host> host, std::shared_ptr<Family> family,
               uint64_t id)
    : exchange_(std::move(exchange)),
      host_(std::move(host)),
      family_(std::move(family)),
      id_(id),
      grid_(exchange_->grid()),
      liveness_(grid_.liveness()),
      spans_(exchange_->spans()),
      regions_(exchange_->regions()),
      rank_(grid_.rank()),
      ranks_(grid_.ranks()),
      process_(getpid()),
      slots_(grid_, exchange_->end()),
      lanes_(ranks_) {
  grid_.check_range(exchange_->end(), Slots::bytes_for(ranks_));
}

// A service's thread keeps its engine alive, so that thread has ended or is this one.
Engine::~Engine() {
  if (service_.joinable() && getpid() == process_) service_.detach();
  if (service_.joinable()) new std::thread(std::move(service_));  // a forked child does not have it
}

Engines Engine::siblings() const {
  Engines found;
  std::vector<std::weak_ptr<Engine>> all;
  if (const std::lock_guard lock(family_->mutex); family_->engines.size() > 1) all = family_->engines;
  for (const auto& each : all)
    if (auto engine = each.lock(); engine && engine.get() != this && !engine->stopped_)
      found.push_back(std::move(engine));
  return found;
}

Engines Engine::all() {
  Engines found;
  auto& [mutex, families] = Families::of_process();
  const std::lock_guard lock(mutex);
  for (const auto& [_, each] : families)
    if (const auto family = each.lock()) {
      const std::lock_guard family_lock(family->mutex);
      for (const auto& member : family->engines)
        if (auto engine = member.lock()) found.push_back(std::move(engine));
    }
  return found;
}

Visit* Engine::visit() const {
  const std::lock_guard lock(family_->mutex);
  for (Visit* each : family_->visits)
    if (each->engine == this && each->thread == std::this_thread::get_id()) return each;
  return nullptr;
}

std::optional<bool> Engine::mode() const {
  const Visit* found = getpid() == process_ ? visit() : nullptr;
  return found ? std::optional(found->serving) : std::nullopt;
}

const Visit& Engine::serving_visit() const {
  const Visit* found = visit();
  if (!found || !found->serving)
    throw misuse("A serving call cannot be part of a call in step. Use dispatch and combine.");
  return *found;
}

void Engine::check_usable() const {
  if (getpid() != process_)
    throw misuse("A forked process cannot use its parent's rank. Make these calls in the parent.");
  if (computer_ == std::this_thread::get_id())
    throw misuse("A layer's function called the fabric. Compute only on the rows it is given.");
}

// What interrupted calls have left undone. A peer may wait for it in any model, and only then make its next call.
void Engine::take_up(const Visit& visit) {
  if (const auto error = std::exchange(unreported_, std::nullopt)) throw *error;
  if (goal_ != Goal::kNone) pursue(visit);
  for (const auto& sibling : visit.siblings) {
    const Loan loan(*sibling);
    if (!loan || sibling->goal_ != Goal::kCall || sibling->mode()) continue;
    Call call(sibling, true);
    call.enter();
    try {
      sibling->pursue(*call.visit_);
    } catch (const Error& error) {
      if (error.ends_only_span) sibling->unreported_ = error;
    }
  }
}

void Engine::Call::enter() {
  Engine& engine = *engine_;
  auto visit =
      std::make_unique<Visit>(Visit{&engine, std::this_thread::get_id(), {}, serving_, false, next_turn(), {}});
  visit->pass = engine.gate_.enter([&] { engine.grid_.check_interrupt(); });
  if (visit->pass == Gate::Pass::kAlone) {
    visit->siblings = engine.siblings();
    engine.user_ = visit->thread, engine.keeper_ = this_thread(), engine.claimed_ = true;
  }
  const std::lock_guard lock(engine.family_->mutex);
  engine.family_->visits.push_back((visit_ = std::move(visit)).get());
}

void Engine::Call::drop() {
  Engine& engine = *engine_;
  const std::unique_ptr<Visit> visit = std::move(visit_);
  if (!visit || getpid() != engine.process_) return;
  engine.deputy_.dismiss(visit->turn);
  {
    const std::lock_guard lock(engine.family_->mutex);
    std::erase(engine.family_->visits, visit.get());
  }
  engine.unprepare(visit->turn);
  for (const auto& sibling : visit->siblings) sibling->unprepare(visit->turn);
  if (visit->pass == Gate::Pass::kAlone) engine.claimed_ = keeps_claim_;
  if (engine.gate_.leave(visit->pass)) engine.grid_.wake();
}

bool Engine::Call::begin() {
  Engine& engine = *engine_;
  engine.check_usable();
  if (const Visit* outer = engine.visit()) return outer->serving;
  enter();
  try {
    const bool is_guest = visit_->pass == Gate::Pass::kGuest;
    if (is_guest && !serving_)
      throw misuse(
          "This call moves in step, so it cannot be made inside a service. Use eval mode and torch.no_grad(), or "
          "leave the service first.");
    if (!is_guest) engine.take_up(*visit_);
    // So that a repaired copy needs no announcement.
    if (engine.detoured_.exchange(false)) try {
        engine.host_->forget_detours();
      } catch (...) {
        engine.detoured_ = true;
        throw;
      }
    if (serving_) engine.liveness_.check();
    if (serving_ && !is_guest) {
      engine.pursue(*visit_);
      engine.prepare(visit_->turn);
      // A GPU's work would queue behind whatever blocks the caller.
      if (engine.ranks_ > 1 && !engine.regions_.device) engine.deputy_.watch(visit_->turn);
    }
  } catch (...) {
    drop();
    throw;
  }
  return serving_;
}

bool Engine::Call::owes_a_vote() const {
  return visit_ && serving_ && visit_->pass == Gate::Pass::kAlone && getpid() == engine_->process_;
}

void Engine::Call::end() {
  const std::unique_ptr<Call, void (*)(Call*)> dropping(this, [](Call* self) { self->drop(); });
  if (!owes_a_vote()) return;
  engine_->deputy_.dismiss(visit_->turn);
  engine_->aim_at(Goal::kCall);
  engine_->pursue(*visit_);
}

void Engine::Call::interrupt() {
  const std::unique_ptr<Call, void (*)(Call*)> dropping(this, [](Call* self) { self->drop(); });
  if (!owes_a_vote()) return;
  engine_->deputy_.dismiss(visit_->turn);
  engine_->aim_at(Goal::kCall);
  // If it can vote at once, the peers' calls need not wait for its next one.
  if (engine_->blocker() == Grid::kNobody && !engine_->liveness_.troubled()) engine_->step();
}

bool Engine::serve(const std::function<void()>& first) {
  check_usable();
  if (visit()) throw inside_a_call();
  Call call(shared_from_this(), true);
  call.enter();
  Visit& visit = *call.visit_;
  if (visit.pass == Gate::Pass::kGuest)
    throw misuse("Cannot call serve inside a service, which answers already. Leave the service instead.");
  // Being called again, it goes on where an interrupt has ended it.
  const bool resumes = std::max(goal_, next_goal_) == Goal::kServe;
  if (!resumes) take_up(visit);
  liveness_.check();
  // As in any serving call, its requests must come after the end of a span in step.
  if (!resumes && first) pursue(visit);
  prepare(visit.turn);
  if (!resumes && first) first();
  if (!resumes) aim_at(Goal::kServe);
  try {
    pursue(visit);
  } catch (const Error&) {
    goal_ = next_goal_ = Goal::kNone;  // the span in step before it has lost a rank
    throw;
  }

  int gone = 0;
  for (int peer = 0; peer < ranks_; ++peer) gone += liveness_.is_lost(peer) || spans_.latest(peer) == Spans::kDone;
  // Ranks that only serve could otherwise pass one barrier after another.
  const bool is_alone = gone == ranks_ - 1 || (gone > 0 && !had_work_);
  if (is_alone && was_alone_ && !had_work_) std::this_thread::sleep_for(kLonelyNap);
  was_alone_ = is_alone, had_work_ = false;
  call.keeps_claim_ = !is_alone;
  return !is_alone;
}

void Engine::close(const Engines& engines) {
  std::list<Call> calls;
  for (const auto& engine : engines) {
    engine->check_usable();
    if (engine->visit()) throw inside_a_call();
    engine->gate_.end(), engine->grid_.wake();
    calls.emplace_back(engine, true).enter();
  }
  for (const auto& engine : engines) engine->aim_at(Goal::kClose);
  for (Call& call : calls) {
    Engine& engine = *call.engine_;
    Engines& others = call.visit_->siblings;
    for (const auto& other : engines)
      if (other != call.engine_ && !std::ranges::count(others, other)) others.push_back(other);
    // A rank that has all its results loses nothing with a peer, so a loss only ends the serving.
    for (bool again = true; std::exchange(again, false);) try {
        engine.liveness_.check();
        engine.prepare(call.visit_->turn);
        engine.pursue(*call.visit_);
      } catch (const Error& error) {
        if (error.fault != Fault::kRankLost) throw;
        again = error.ends_only_span;
      }
  }
}

void Engine::start_service() {
  check_usable();
  if (visit()) throw misuse("Cannot start a service inside another call. Wait until that has returned.");
  Call call(shared_from_this(), true);
  call.enter();
  Visit& visit = *call.visit_;
  if (visit.pass == Gate::Pass::kGuest) throw misuse("This rank is in a service already. Use that one.");
  // An error has ended the last service on this rank, or its start, and the peers have heard nothing of it.
  if (goal_ == Goal::kService) next_goal_ = Goal::kNone;
  if (goal_ == Goal::kServe && !cast_) goal_ = Goal::kNone;
  if (goal_ != Goal::kService) take_up(visit);
  liveness_.check();
  // The peers may have calls left, and a service casts no vote on those.
  if ((spans_.span() & Spans::kLast) != Spans::kLast - 1) aim_at(Goal::kService);
  try {
    pursue(visit);
    prepare(next_turn());
  } catch (const Error&) {
    goal_ = Goal::kNone;  // the span in step before it has lost a rank
    throw;
  } catch (...) {
    (goal_ == Goal::kNone ? goal_ : next_goal_) = Goal::kServe;
    throw;
  }
  had_work_ = call.keeps_claim_ = true;
  const std::lock_guard lock(service_mutex_);
  if (service_.joinable()) service_.join();
  gate_.open();
  service_ = std::thread([self = shared_from_this()] { self->run_service(); });
  pthread_setname_np(service_.native_handle(), "fng-service");
}

void Engine::run_service() {
  const Visit visit{this, std::this_thread::get_id(), Gate::Pass::kAlone, true, true, prepared_for_, {}};
  const auto pending = [&] { return stopped_ || gate_.has_ended() ? Grid::kNobody : rank_; };
  try {
    or_leave([&] { await(visit, pending, "", Waiting::kIdle); });
  } catch (const std::exception& error) {
    liveness_.leave(Fault::kRankLost, rank_name(rank_) + " left the job, since its service failed. " + error.what());
    if (!stopped_) grid_.warn(rank_name(rank_) + "'s service has ended. " + error.what());
    while (pending() != Grid::kNobody) std::this_thread::sleep_for(kLonelyNap);
  }
  {
    const Computing computing(*this);
    unprepare(visit.turn);
  }
  goal_ = Goal::kServe;
  gate_.end(), gate_.shut();
}

// Guests only ask, and may do so side by side.
Deputy::Seat Engine::seat_for(const Visit& visit) {
  return visit.pass == Gate::Pass::kAlone ? deputy_.take_seat() : Deputy::Seat();
}

// It only answers. The votes wait for the caller.
bool Engine::stand_in(uint64_t turn) {
  if (liveness_.ended()) return false;
  try {
    grid_.progress();
    liveness_.check();
    return answer_all(nullptr, turn, /*exact=*/true);
  } catch (const std::exception& error) {
    liveness_.leave(Fault::kRankLost, rank_name(rank_) + " left the job, since it could not answer. " + error.what());
    return false;
  }
}

void Engine::end_service() {
  if (getpid() != process_) return;
  gate_.end();
  grid_.wake();
}

void Engine::stop() {
  if (getpid() != process_) return;
  stopped_ = true;
  if (computer_ == std::this_thread::get_id()) return;
  grid_.wake();
  deputy_.stop();
  if (const std::lock_guard lock(service_mutex_); service_.joinable()) service_.join();
  const Computing computing(*this);
}

}  // namespace fng
