// A list of operations for Python, which has checked their shapes and keeps their weights alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <deque>

#include "../arguments.h"
#include "operations.h"

namespace nb = nanobind;

namespace pim {
namespace {

using ViewArgs = std::tuple<int64_t, int64_t, int64_t, int, int, int, std::string>;
using NumbersArgs = std::tuple<uintptr_t, std::string>;
using RaggedArgs = std::tuple<int64_t, int64_t, int64_t, int64_t, std::vector<uintptr_t>>;
using SiteArgs = std::tuple<std::vector<uintptr_t>, int64_t, uintptr_t, int64_t, uintptr_t, int64_t>;

struct Program {
  explicit Program(std::string path) : path(std::move(path)) {}

  const Kernels* kernels(const std::string& dtype) const {
    return dtype == "int64" ? nullptr : &kernels_for(path, dtype);
  }

  View view(const ViewArgs& args) const {
    const auto& [start, row_bytes, offset, width, heads, step, dtype] = args;
    return {start, row_bytes, offset, width, heads, step, kernels(dtype)};
  }

  std::vector<View> views(const std::vector<ViewArgs>& given) const {
    std::vector<View> all;
    for (const ViewArgs& each : given) all.push_back(view(each));
    return all;
  }

  Numbers numbers(const NumbersArgs& args) const { return {at(std::get<0>(args)), kernels(std::get<1>(args))}; }

  Banks banks(const std::string& dtype, const BanksArgs& args) {
    return unpack({path, dtype, 1}, matrices.emplace_back(args));
  }

  template <class Each>
  void add(Each operation) {
    operations.emplace_back(std::move(operation));
  }

  // False if the relay has failed.
  bool run(const RaggedArgs& ragged, const SiteArgs& site, uintptr_t function, uintptr_t context, int threads) const {
    const auto& [tokens, sequences, pages_per_sequence, logits, arrays] = ragged;
    const Ragged batch{tokens,
                       sequences,
                       pages_per_sequence,
                       logits,
                       at<int64_t>(arrays.at(0)),
                       at<int64_t>(arrays.at(1)),
                       at<int32_t>(arrays.at(2)),
                       at<int32_t>(arrays.at(3)),
                       at<int32_t>(arrays.at(4)),
                       at<int64_t>(arrays.at(5))};
    const auto& [pools, pages, arena, capacity, result, result_row_bytes] = site;
    // A long prompt takes minutes, and Ctrl-C must end it.
    auto heard = std::chrono::steady_clock::now();
    const auto hear_signals = [&] {
      const auto now = std::chrono::steady_clock::now();
      if (now - heard < std::chrono::milliseconds(100)) return;
      heard = now;
      const nb::gil_scoped_acquire gil;
      if (PyErr_CheckSignals()) throw nb::python_error();
    };
    try {
      const nb::gil_scoped_release released;
      run_step(operations, batch, {pools, pages, at<char>(arena), capacity, at<char>(result), result_row_bytes},
               {reinterpret_cast<decltype(Relay::function)>(function), at(context)}, std::max(threads, 1),
               hear_signals);
      return true;
    } catch (const RelayFailed&) {
      return false;
    }
  }

  const std::string path;
  std::deque<BanksArgs> matrices;  // whose addresses the banks point to
  std::vector<Operation> operations;
};

}  // namespace

void bind_step(nb::module_& module) {
  using V = const ViewArgs&;
  using N = const NumbersArgs&;
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("MOST_ROTATED") = kMostRotated;
  module.attr("MOST_GROUPS") = kMostGroups;
  nb::class_<Program>(module, "Program")
      .def(nb::init<std::string>())
      .def("run", &Program::run)
      .def("embed", [](Program& p, const std::string& dtype, const BanksArgs& table, float scale,
                       V out) { p.add(Embed{p.banks(dtype, table), scale, p.view(out)}); })
      .def("copy",
           [](Program& p, V x, float scale, bool adds, V out) { p.add(Copy{p.view(x), scale, adds, p.view(out)}); })
      .def("normalize", [](Program& p, V x, N weight, float epsilon,
                           V out) { p.add(Normalize{p.view(x), p.numbers(weight), epsilon, p.view(out)}); })
      .def("angles", [](Program& p, N frequencies, float scale,
                        V out) { p.add(Angles{p.numbers(frequencies), scale, p.view(out)}); })
      .def("rotate", [](Program& p, V x, V angles, bool interleaved,
                        V out) { p.add(Rotate{p.view(x), p.view(angles), interleaved, p.view(out)}); })
      .def("swiglu", [](Program& p, V gate, V up, V out) { p.add(Swiglu{p.view(gate), p.view(up), p.view(out)}); })
      .def("keep", [](Program& p, const std::vector<ViewArgs>& buffers) { p.add(Keep{p.views(buffers)}); })
      .def("multiply",
           [](Program& p, V x, const std::vector<BanksArgs>& given, float scale, bool adds,
              const std::vector<ViewArgs>& outs) {
             std::vector<Banks> matrices;
             for (const BanksArgs& each : given) matrices.push_back(p.banks(std::get<std::string>(x), each));
             p.add(Multiply{p.view(x), std::move(matrices), scale, adds, p.views(outs)});
           })
      .def("choose",
           [](Program& p, V logits, bool sigmoid, bool normalizes, N bias, int groups, int kept_groups, float scale,
              V ids, V weights) {
             p.add(Choose{p.view(logits), sigmoid, normalizes, p.numbers(bias), groups, kept_groups, scale, p.view(ids),
                          p.view(weights)});
           })
      .def("exchange", [](Program& p, int64_t layer, V x, V ids, V weights,
                          V out) { p.add(Exchange{layer, p.view(x), p.view(ids), p.view(weights), p.view(out)}); })
      .def("attend", [](Program& p, int layer, const std::string& dtype, V queries, V keys, V values, bool latent,
                        float scale, int window, N sinks, V out) {
        p.add(Attend{layer, p.kernels(dtype), p.view(queries), p.view(keys), p.view(values), latent, scale, window,
                     p.numbers(sinks), p.view(out)});
      });
}

}  // namespace pim
