// The engine for Python. Calls and services are context managers of native code, because an interrupt could come
// between any two steps of one that is written in Python.
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "../python.h"
#include "engine.h"

namespace fng {
namespace {

Owner owning(nb::object object) {
  return Owner(object.release().ptr(), [](void* held) {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire gil;
    Py_DECREF(static_cast<PyObject*>(held));
  });
}

// Calls the methods of an `fng._serving.Server`, which it does not keep alive.
class PythonHost final : public Host {
 public:
  explicit PythonHost(nb::handle host) : reference_(owning(nb::weakref(host))) {}

  template <class... Arguments>
  nb::object call(const char* method, Arguments&&... arguments) const {
    const nb::object host = nb::handle(static_cast<PyObject*>(reference_.get()))();
    if (host.is_none()) throw Error(Fault::kFabricError, "An exchange was dropped while it served. Close it first.");
    return host.attr(method)(std::forward<Arguments>(arguments)...);
  }

  Handlers prepare() override {
    const nb::gil_scoped_acquire gil;
    const nb::object prepared = call("_prepare");
    Handlers handlers{{}, owning(prepared)};
    for (const nb::handle each : prepared) {
      NativeHandler& handler = handlers.by_layer.emplace_back();
      if (each.is_none()) continue;
      handler.function = reinterpret_cast<decltype(handler.function)>(nb::cast<uintptr_t>(each[0]));
      handler.context = at<void>(nb::cast<uintptr_t>(each[1]));
      handler.keys = nb::cast<int64_t>(each[2]);
    }
    return handlers;
  }

  Room room(int64_t count) override {
    const nb::gil_scoped_acquire gil;
    const nb::object rows = call("_room", count);
    return {unpack<Target>(nb::cast<ColumnsArgs>(rows.attr("addresses")())), owning(rows)};
  }

  Sums compute(uint64_t layer, uint64_t variant, const Room& room) override {
    const nb::gil_scoped_acquire gil;
    const nb::object sums = call("_compute", layer, variant, nb::handle(static_cast<PyObject*>(room.owner.get())));
    if (nb::isinstance<nb::int_>(sums)) return {nullptr, nb::cast<int64_t>(sums), {}};
    return {at(nb::cast<uintptr_t>(sums[0])), -1, owning(sums)};
  }

  std::optional<std::string> respond(const std::string& question, int64_t most) override {
    const nb::gil_scoped_acquire gil;
    const nb::object answer = call("_respond", nb::bytes(question.data(), question.size()), most);
    if (answer.is_none()) return std::nullopt;
    const auto bytes = nb::cast<nb::bytes>(answer);
    return std::string(bytes.c_str(), bytes.size());
  }

  void route(const Refusals& refusals) override {
    const nb::gil_scoped_acquire gil;
    call("_route", refusals);
  }

  void forget_detours() override {
    const nb::gil_scoped_acquire gil;
    call("_forget_detours");
  }

 private:
  const Owner reference_;
};

struct PythonEngine {
  std::shared_ptr<Engine> engine;
  const PythonHost* host;

  // The host says what a loss means. Anything else stays as it is.
  nb::object explained(nb::handle error) const {
    return nb::isinstance(error, error_class(Fault::kRankLost)) ? host->call("_explain", error) : nb::borrow(error);
  }

  [[noreturn]] static void raise(nb::handle error) {
    PyException_SetCause(error.ptr(), nullptr);  // as `from None` does
    PyErr_SetObject(error.type().ptr(), error.ptr());
    throw nb::python_error();
  }

  // Without the GIL, which handlers on other threads need.
  template <class Body>
  auto run(Body body) const {
    try {
      const nb::gil_scoped_release released;
      return body();
    } catch (const Error& error) {
      if (error.fault != Fault::kRankLost) throw;
      raise(explained(python_error_of(error)));
    } catch (nb::python_error& error) {
      leave_on_exit(error.value());
      if (const nb::object other = explained(error.value()); !other.is(error.value())) raise(other);
      throw;
    }
  }

  // Nobody catches it, and the process's exit would otherwise stay to serve.
  void leave_on_exit(nb::handle error) const {
    if (nb::isinstance(error, nb::handle(PyExc_SystemExit))) host->call("_leave", error);
  }
};

struct PythonCall {
  PythonCall(const PythonEngine& engine, bool serving) : engine(engine), call(engine.engine, serving) {}
  // For one that was entered and never left. The deputy may need the GIL to finish.
  ~PythonCall() {
    if (!call.is_outermost()) return;
    const nb::gil_scoped_release released;
    call.drop();
  }

  // Inside another call neither waits, and so they keep the GIL.
  bool enter() {
    return engine.engine->mode() ? call.begin() : engine.run([&] { return call.begin(); });
  }

  void exit(nb::handle error) {
    if (error.is_none()) return call.is_outermost() ? engine.run([&] { call.end(); }) : void();
    const bool is_ordinary = PyErr_GivenExceptionMatches(error.ptr(), PyExc_Exception) ||
                             PyErr_GivenExceptionMatches(error.ptr(), PyExc_GeneratorExit);
    // If the job has ended meanwhile, the caller's own error is still the one to report.
    try {
      const nb::gil_scoped_release released;
      is_ordinary ? call.end() : call.interrupt();
    } catch (const Error&) {
    } catch (nb::python_error& other) {
      if (!other.matches(error_class(Fault::kFabricError))) throw;
    }
    engine.leave_on_exit(error);
    if (const nb::object other = engine.explained(error); !other.is(error)) engine.raise(other);
  }

  const PythonEngine engine;
  Engine::Call call;
};

struct PythonService {
  PythonEngine engine;

  // An error must not wait for peers that may serve for days. The rank's next call does, if there is one.
  void exit(nb::handle error) const {
    engine.run([&] {
      engine.engine->end_service();
      if (error.is_none() && !engine.engine->is_stopped()) engine.engine->serve();
      engine.engine->set_claimed(false);
    });
    if (!error.is_none()) engine.leave_on_exit(error);
  }
};

// Inside a serving call.
void request(const PythonEngine& self, const ColumnsArgs& source, bool narrow_weights, uintptr_t out, uint64_t layer,
             uint64_t variant, int64_t spare_key) {
  Engine::Rows rows{unpack<Source>(source), layer, variant, spare_key};
  std::vector<float> widened(narrow_weights ? rows.source.count * self.engine->layout().keys_per_row : 0);
  if (narrow_weights) {
    widen(widened, reinterpret_cast<const std::byte*>(rows.source.weights), self.engine->layout().dtype);
    rows.source.weights = widened.data();
  }
  self.run([&] { self.engine->request(rows, at(out)); });
}

// Lets another package's native code make requests with no Python, inside a serving call of its thread.
struct Relay {
  const PythonEngine engine;
  std::exception_ptr error;

  static bool request(void* context, int64_t layer, const void* rows, const int64_t* keys, const float* weights,
                      int64_t count, void* sums) {
    Relay& self = *static_cast<Relay*>(context);
    try {
      const Source source{static_cast<const std::byte*>(rows), keys, weights, count};
      self.engine.engine->request({source, uint64_t(layer), 0, -1}, static_cast<std::byte*>(sums));
      return true;
    } catch (const std::exception&) {
      self.error = std::current_exception();
      return false;
    }
  }

  void raise_error() {
    if (const auto kept = std::exchange(error, nullptr)) engine.run([&] { std::rethrow_exception(kept); });
  }
};

}  // namespace

void bind_engine(nb::module_& module) {
  module.def("exchange_bytes", Engine::bytes_for);
  module.def("is_deputy", Deputy::is_this_thread);
  const auto or_none = nb::arg().none();

  nb::class_<PythonCall>(module, "Call")
      .def("__enter__", &PythonCall::enter)
      .def(
          "__exit__", [](PythonCall& self, nb::handle, nb::handle error, nb::handle) { self.exit(error); }, or_none,
          or_none, or_none);

  nb::class_<PythonService>(module, "Service")
      .def("__enter__", [](PythonService& self) { self.engine.run([&] { self.engine.engine->start_service(); }); })
      .def(
          "__exit__", [](PythonService& self, nb::handle, nb::handle error, nb::handle) { self.exit(error); }, or_none,
          or_none, or_none);

  nb::class_<Relay>(module, "Relay")
      .def_prop_ro("function", [](const Relay&) { return reinterpret_cast<uintptr_t>(&Relay::request); })
      .def_prop_ro("context", [](const Relay& self) { return reinterpret_cast<uintptr_t>(&self); })
      .def("raise_error", &Relay::raise_error);

  nb::class_<PythonEngine>(module, "Engine")
      .def("__init__",
           [](PythonEngine* self, std::shared_ptr<Exchange> exchange, nb::handle host, uint64_t family, uint64_t id) {
             auto python = std::make_unique<PythonHost>(host);
             const PythonHost* kept = python.get();
             new (self) PythonEngine{Engine::make(std::move(exchange), std::move(python), family, id), kept};
           })
      .def("call", [](const PythonEngine& self, bool serving) { return new PythonCall(self, serving); })
      .def("service", [](const PythonEngine& self) { return PythonService{self}; })
      .def("request", request)
      .def("relay", [](const PythonEngine& self) { return new Relay{self, nullptr}; })
      .def("ask",
           [](const PythonEngine& self, int peer, const nb::bytes& question) -> nb::object {
             const std::string text(question.c_str(), question.size());
             const auto answer = self.run([&] { return self.engine->ask(peer, text); });
             return answer ? nb::object(nb::bytes(answer->data(), answer->size())) : nb::none();
           })
      .def(
          "serve",
          [](const PythonEngine& self, const std::function<void()>& first) {
            return self.run([&] { return self.engine->serve(first); });
          },
          or_none)
      .def("begin_wait", [](const PythonEngine& self) { self.engine->begin_wait(); })
      .def(
          "break_deadlock", [](const PythonEngine& self, int peer) { self.engine->break_deadlock(peer); }, kWithoutGil)
      .def_prop_rw(
          "keeper", [](const PythonEngine& self) { return self.engine->keeper(); },
          [](const PythonEngine& self, uint64_t thread) { self.engine->set_keeper(thread); })
      .def_prop_rw(
          "is_claimed", [](const PythonEngine& self) { return self.engine->is_claimed(); },
          [](const PythonEngine& self, bool claimed) { self.engine->set_claimed(claimed); })
      .def("mode", [](const PythonEngine& self) { return self.engine->mode(); })
      .def("bypass", [](const PythonEngine& self) { self.engine->bypass(); })
      .def("forget_losses", [](const PythonEngine& self) { self.engine->forget_losses(); })
      .def("note_detour", [](const PythonEngine& self) { self.engine->note_detour(); })
      .def("stop", [](const PythonEngine& self) { self.engine->stop(); }, kWithoutGil);

  module.def("close_engines", [](const std::vector<PythonEngine>& given) {
    Engines engines;
    for (const PythonEngine& each : given) engines.push_back(each.engine);
    const nb::gil_scoped_release released;
    Engine::close(engines);
  });
}

}  // namespace fng
