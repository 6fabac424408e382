// Arrays arrive as addresses, with 0 for none. The front ends have checked their shapes, dtypes and strides.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "arguments.h"
#include "quantize.h"
#include "scratch.h"
#include "xla/handler.h"

namespace nb = nanobind;

namespace {

using pim::at, pim::BanksArgs, pim::EngineArgs, pim::unpack;

using GateArgs = std::tuple<float, float, float, bool>;
using RouteArgs = std::tuple<int64_t, int, int, int64_t, uintptr_t, uintptr_t, uintptr_t>;
using RowsArgs = std::tuple<uintptr_t, bool>;

pim::Route unpack(const RouteArgs& args) {
  const auto& [tokens, top_k, experts, size, offsets, pairs, places] = args;
  return {tokens, top_k, experts, size, at<int32_t>(offsets), at<int32_t>(pairs), at<int32_t>(places)};
}

pim::Rows unpack(const RowsArgs& args) { return {at(std::get<0>(args)), std::get<1>(args)}; }

void route(const RouteArgs& route, uintptr_t ids) { pim::fill_route(unpack(route), at<int64_t>(ids)); }

void to_places(const EngineArgs& engine, const RouteArgs& route, const RowsArgs& rows, const BanksArgs& banks,
               uintptr_t out) {
  pim::to_places(unpack(engine), unpack(route), unpack(rows), unpack(engine, banks), at(out));
}

void to_tokens(const EngineArgs& engine, const RouteArgs& route, uintptr_t hidden, uintptr_t weights,
               const BanksArgs& banks, uintptr_t y) {
  pim::to_tokens(unpack(engine), unpack(route), at(hidden), at<float>(weights), unpack(engine, banks), at(y));
}

void swiglu_layer(const EngineArgs& engine, const RouteArgs& route, uintptr_t x, uintptr_t weights,
                  const BanksArgs& gate_up, const BanksArgs& down, uintptr_t y, uintptr_t gates) {
  pim::swiglu_layer(unpack(engine), unpack(route), at(x), at<float>(weights), unpack(engine, gate_up),
                    unpack(engine, down), at(y), at(gates));
}

void moe(const EngineArgs& engine, uintptr_t x, uintptr_t ids, uintptr_t weights, bool narrow_weights, int64_t tokens,
         int top_k, const BanksArgs& gate_up, const BanksArgs& down, uintptr_t y, const GateArgs& gate) {
  std::vector<float> widened(narrow_weights ? tokens * top_k + 16 : 0);  // with room for a whole last vector
  if (narrow_weights) unpack(engine).kernels.widen(widened.data(), at(weights), tokens * top_k);
  pim::moe(unpack(engine), at(x), at<int64_t>(ids), narrow_weights ? widened.data() : at<float>(weights), tokens, top_k,
           unpack(engine, gate_up), unpack(engine, down), at(y), std::make_from_tuple<pim::Gate>(gate));
}

// `moe` with all but the tokens fixed, for fng's engine.
class Prepared {
 public:
  Prepared(const EngineArgs& engine, const BanksArgs& gate_up, const BanksArgs& down, const GateArgs& gate)
      : given_{gate_up, down},
        engine_(unpack(engine)),
        gate_up_(unpack(engine, given_[0])),
        down_(unpack(engine, given_[1])),
        gate_(std::make_from_tuple<pim::Gate>(gate)) {}
  Prepared(const Prepared&) = delete;

  // An fng::NativeHandler's function and context.
  std::tuple<uintptr_t, uintptr_t> handler() const {
    return {reinterpret_cast<uintptr_t>(&run), reinterpret_cast<uintptr_t>(this)};
  }

 private:
  static const char* run(const void* context, const void* x, const int64_t* ids, const float* weights,
                         const int64_t* ends, int64_t batches, int64_t top_k, void* y) noexcept {
    const auto& self = *static_cast<const Prepared*>(context);
    try {
      pim::moe(self.engine_, x, ids, weights, ends[batches - 1], top_k, self.gate_up_, self.down_, y, self.gate_,
               {ends, size_t(batches)});
      return nullptr;
    } catch (const std::exception& error) {
      thread_local std::string reason;
      return (reason = error.what()).c_str();
    }
  }

  const BanksArgs given_[2];  // whose addresses the banks point to
  const pim::Engine engine_;
  const pim::Banks gate_up_, down_;
  const pim::Gate gate_;
};

// It lives as long as the capsule.
auto prepare(const EngineArgs& engine, const BanksArgs& gate_up, const BanksArgs& down, const GateArgs& gate) {
  const auto* prepared = new Prepared(engine, gate_up, down, gate);
  const nb::capsule owner(prepared, [](void* each) noexcept { delete static_cast<Prepared*>(each); });
  return std::tuple_cat(prepared->handler(), std::tuple(owner));
}

void linear(const EngineArgs& engine, uintptr_t x, int64_t tokens, const BanksArgs& banks, uintptr_t out) {
  pim::linear(unpack(engine), at(x), tokens, unpack(engine, banks), at(out));
}

void expand(const EngineArgs& engine, const BanksArgs& banks, uintptr_t out) {
  pim::expand(unpack(engine), unpack(engine, banks), at(out));
}

void quantize(const EngineArgs& engine, const std::string& format, uintptr_t matrix, int64_t rows, int64_t depth,
              uintptr_t out) {
  pim::quantize(unpack(engine), format, at(matrix), rows, depth, at<uint8_t>(out));
}

void sum_places(const EngineArgs& engine, const RouteArgs& route, uintptr_t rows, int64_t width, uintptr_t weights,
                uintptr_t y) {
  pim::sum_places(unpack(engine), unpack(route), at(rows), width, at<float>(weights), at(y));
}

void sum_places_backward(const EngineArgs& engine, const RouteArgs& route, uintptr_t d_y, uintptr_t rows, int64_t width,
                         uintptr_t weights, uintptr_t d_rows, uintptr_t d_weights) {
  pim::sum_places_backward(unpack(engine), unpack(route), at(d_y), at(rows), width, at<float>(weights), at(d_rows),
                           at<float>(d_weights));
}

void down_backward(const EngineArgs& engine, const RouteArgs& route, uintptr_t d_y, uintptr_t rows, bool gated,
                   uintptr_t weights, const BanksArgs& banks, uintptr_t d_rows, uintptr_t d_weights,
                   uintptr_t weighted) {
  pim::down_backward(unpack(engine), unpack(route), at(d_y), at(rows), gated, at<float>(weights), unpack(engine, banks),
                     {at(d_rows), at<float>(d_weights), at(weighted)});
}

void matrix_gradient(const EngineArgs& engine, const RouteArgs& route, const RowsArgs& d_out, const RowsArgs& rows,
                     const BanksArgs& out) {
  pim::matrix_gradient(unpack(engine), unpack(route), unpack(d_out), unpack(rows), unpack(engine, out));
}

void bias_gradient(const EngineArgs& engine, const RouteArgs& route, uintptr_t d_out, int64_t width, uintptr_t weights,
                   uintptr_t out) {
  pim::bias_gradient(unpack(engine), unpack(route), at(d_out), width, at<float>(weights), at(out));
}

int64_t scratch_bytes() { return pim::scratch_bytes; }

}  // namespace

namespace pim {
void bind_step(nb::module_& module);
}

NB_MODULE(_native, module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  module.def("paths", pim::path_names);
  module.def("scratch_bytes", scratch_bytes);
  module.def("xla_handler", pim::xla_handler);
  module.def("route", route, without_gil);
  module.def("to_places", to_places, without_gil);
  module.def("to_tokens", to_tokens, without_gil);
  module.def("swiglu_layer", swiglu_layer, without_gil);
  module.def("moe", moe, without_gil);
  module.def("prepare", prepare);
  module.def("linear", linear, without_gil);
  module.def("expand", expand, without_gil);
  module.def("quantize", quantize, without_gil);
  module.def("sum_places", sum_places, without_gil);
  module.def("sum_places_backward", sum_places_backward, without_gil);
  module.def("down_backward", down_backward, without_gil);
  module.def("matrix_gradient", matrix_gradient, without_gil);
  module.def("bias_gradient", bias_gradient, without_gil);
  pim::bind_step(module);
}
