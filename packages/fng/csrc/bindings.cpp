#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/variant.h>

#include "exchange/exchange.h"
#include "python.h"
#include "transports/nixl.h"
#include "transports/shm.h"
#include "transports/tcp.h"
#include "transports/verbs.h"
#include "xla/worker.h"

using namespace fng;

namespace {

using Extents = std::vector<std::tuple<uintptr_t, size_t>>;

std::vector<std::span<std::byte>> spans_at(const Extents& extents) {
  std::vector<std::span<std::byte>> parts;
  for (const auto& [address, bytes] : extents) parts.emplace_back(at(address), bytes);
  return parts;
}

// Holds a Python object's memory in place while the GIL is released.
struct Buffer : Py_buffer {
  explicit Buffer(nb::handle object) {
    if (PyObject_GetBuffer(object.ptr(), this, PyBUF_C_CONTIGUOUS) != 0) throw nb::python_error();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(this); }
};

void run_signal_handlers() {
  // A thread of our own has no signals to see, and may outlive the interpreter.
  if (!PyGILState_GetThisThreadState()) return;
  nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void log_warning(const std::string& text) {
  if (!nb::is_alive()) return;
  nb::gil_scoped_acquire gil;
  nb::module_::import_("logging").attr("getLogger")("fng").attr("warning")(text);
}

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object value = python_error_of(error);
    PyErr_SetObject(value.type().ptr(), value.ptr());
  }
}

void bind_transports(nb::module_& module) {
  module.attr("SHM_PREFIX") = kShmPrefix;
  nb::class_<Heap>(module, "Heap").def_prop_ro("size", &Heap::size);
  nb::class_<Link>(module, "Link");
  module.def("shm_heap", shm_heap);
  module.def("shm_link", shm_link);

  nb::class_<Network>(module, "Network")
      .def("probe", &Network::probe)
      .def("cut", [](Network& self, int peer) { self.link(peer)->cut(); })
      .def("delivered", [](Network& self, int peer) { return self.link(peer)->delivered(); })
      .def("failure", [](Network& self, int peer) { return self.link(peer)->failure(); });
  nb::class_<TcpNetwork, Network>(module, "TcpNetwork").def("adopt", &TcpNetwork::adopt, kWithoutGil);
  nb::class_<CardNetwork, Network>(module, "CardNetwork")
      .def("card",
           [](CardNetwork& self, int peer) {
             const std::string card = self.card(peer);
             return nb::bytes(card.data(), card.size());
           })
      .def("connect", [](CardNetwork& self, int peer, const nb::bytes& card) {
        const std::string bytes(card.c_str(), card.size());
        nb::gil_scoped_release released;
        self.connect(peer, bytes);
      });
  nb::class_<VerbsNetwork, CardNetwork>(module, "VerbsNetwork")
      .def("register_device", &VerbsNetwork::register_device, kWithoutGil)
      .def("reach_device", &VerbsNetwork::reach_device)
      .def("release_device", &VerbsNetwork::release_device)
      .def("open_trial", &VerbsNetwork::open_trial, kWithoutGil)
      .def("connect_trial", &VerbsNetwork::connect_trial, kWithoutGil)
      .def("start_trial", &VerbsNetwork::start_trial)
      .def("trial_result", &VerbsNetwork::trial_result)
      .def("close_trials", &VerbsNetwork::close_trials, kWithoutGil);
  module.def("staging_bytes", Network::staging_bytes);
  module.def("open_tcp", open_tcp, kWithoutGil);
  module.def("interface_addresses", interface_addresses);
  module.def("open_nixl", open_nixl, kWithoutGil);
  module.def(
      "open_verbs",
      [](std::shared_ptr<Heap> heap, const std::vector<int>& peers, const std::string& device, int port, int gid_index,
         int traffic_class, int service_level, double patience) {
        return open_verbs(heap, peers, {device, port, gid_index, traffic_class, service_level}, Seconds(patience));
      },
      kWithoutGil);
  Py_AtExit(Network::halt_all);
}

// For each rank, the link to it or the network that has one, or nothing if it is absent.
using Ways = std::vector<std::optional<std::variant<std::shared_ptr<Link>, std::shared_ptr<Network>>>>;

std::shared_ptr<Grid> make_grid(std::shared_ptr<Heap> heap, const Ways& ways, int rank, double peer_timeout,
                                double step_timeout, bool survive) {
  Links links;
  Networks networks;
  for (const auto& way : ways) {
    const auto* network = way ? std::get_if<1>(&*way) : nullptr;
    links.push_back(network ? (*network)->link(links.size()) : way ? std::get<0>(*way) : nullptr);
    if (network && !std::ranges::count(networks, *network)) networks.push_back(*network);
  }
  return std::make_shared<Grid>(heap, links, networks, rank,
                                Patience{Seconds(peer_timeout), Seconds(step_timeout), survive}, run_signal_handlers,
                                log_warning);
}

void bind_grid(nb::module_& module) {
  module.attr("MOST_RANKS") = kMostRanks;
  module.attr("OFFSET_BITS") = kOffsetBits;
  module.def("liveness_bytes", Liveness::bytes_for);

  nb::class_<Grid>(module, "Grid")
      .def(nb::new_(&make_grid))
      .def("put",
           [](Grid& self, uint64_t address, nb::handle data) {
             const Buffer buffer(data);
             nb::gil_scoped_release released;
             self.put(address, buffer.buf, buffer.len);
           })
      .def("put_rows",
           [](Grid& self, uint64_t address, nb::handle data, uint64_t row_bytes, const std::vector<int64_t>& rows) {
             const Buffer buffer(data);
             for (const int64_t row : rows)
               if (row_bytes == 0 || static_cast<uint64_t>(row) >= buffer.len / row_bytes)
                 throw std::invalid_argument("Row " + std::to_string(row) + " of " + std::to_string(row_bytes) +
                                             " bytes is outside the data. Check the rows and row_bytes.");
             nb::gil_scoped_release released;
             self.put_rows(address, buffer.buf, row_bytes, rows);
           })
      .def("read",
           [](Grid& self, uint64_t offset, uint64_t bytes) {
             self.check_range(offset, bytes);
             return nb::bytes(self.heap().data() + offset, bytes);
           })
      .def(
          "put_device",
          [](Grid& self, int peer, uint64_t offset, uintptr_t from, uint64_t bytes) {
            self.put_device_at(peer, offset, at(from), bytes);
          },
          kWithoutGil)
      .def("signal", &Grid::signal, kWithoutGil)
      .def("wait", &Grid::wait_for_signal, kWithoutGil)
      .def("check", [](Grid& self) { self.liveness().check(); })
      .def("lost", [](Grid& self) { return self.liveness().lost(); })
      .def("losses", [](Grid& self) { return self.liveness().losses(); })
      .def("ended", [](Grid& self) { return self.liveness().ended(); })
      .def("reasons", [](Grid& self) { return text_of(self.liveness().loss()); })
      .def("end_job", [](Grid& self, const std::string& why) { self.liveness().end_job(why); })
      .def("start_surviving", [](Grid& self) { self.liveness().start_surviving(); })
      .def("set_mark", &Grid::set_mark, kWithoutGil)
      .def("waive_majority", [](Grid& self, bool waived) { self.liveness().waive_majority(waived); })
      .def("expel", [](Grid& self, int peer, const std::string& reason) { self.liveness().expel(peer, reason); })
      .def("mark_of", &Grid::mark_of)
      .def("cut", &Grid::cut)
      .def("leave", &Grid::leave, kWithoutGil)
      .def("close", &Grid::close, kWithoutGil);
}

void bind_exchange(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("float32", DType::kFloat32)
      .value("bfloat16", DType::kBFloat16)
      .value("float16", DType::kFloat16);
  nb::class_<Layout>(module, "Layout").def(nb::init<int64_t, int64_t, DType, int64_t>());

  nb::class_<DeviceRows::Far>(module, "FarRows").def(nb::init<std::vector<bool>, uintptr_t, uintptr_t>());
  nb::class_<DeviceRows>(module, "DeviceRows")
      .def(nb::init<std::vector<uintptr_t>, DeviceRows::Far, int64_t, DeviceRows::Run>())
      .def_ro("staged_bytes", &DeviceRows::staged_bytes);

  nb::class_<Shipment>(module, "Shipment")
      .def_ro("rows", &Shipment::rows)
      .def_ro("ticket", &Shipment::ticket)
      .def("write_origins", [](const Shipment& self, uintptr_t origins) { self.write_origins(at<int64_t>(origins)); });

  nb::class_<Exchange>(module, "Exchange")
      .def(nb::init<std::shared_ptr<Grid>, Layout, uint64_t, std::vector<int>, std::vector<int64_t>>())
      .def(
          "dispatch",
          [](Exchange& self, const ColumnsArgs& source, DType dtype, int64_t layer) {
            return self.dispatch(unpack<Source>(source), dtype, layer);
          },
          kWithoutGil)
      .def(
          "receive",
          [](Exchange& self, Shipment& shipment, const ColumnsArgs& source, const ColumnsArgs& target) {
            self.receive(shipment, unpack<Source>(source), unpack<Target>(target));
          },
          kWithoutGil)
      .def(
          "combine",
          [](Exchange& self, Shipment& shipment, uintptr_t sums, uintptr_t out) {
            self.combine(shipment, at(sums), at(out));
          },
          kWithoutGil)
      .def(
          "restore",
          [](Exchange& self, uintptr_t keys, int64_t tokens, uintptr_t origins, size_t rows, int64_t ticket,
             DType dtype) {
            return self.restore({nullptr, at<int64_t>(keys), nullptr, tokens}, {at<int64_t>(origins), rows}, ticket,
                                dtype);
          },
          kWithoutGil)
      .def(
          "combine_backward",
          [](Exchange& self, Shipment& shipment, uintptr_t tokens, uintptr_t out) {
            self.combine_backward(shipment, at(tokens), at(out));
          },
          kWithoutGil)
      .def(
          "dispatch_backward",
          [](Exchange& self, Shipment& shipment, bool rows, bool weights, const ColumnsArgs& received,
             const ColumnsArgs& out) {
            self.dispatch_backward(shipment, {shipment.dtype, rows, weights}, unpack<Source>(received),
                                   unpack<Target>(out));
          },
          kWithoutGil)
      .def(
          "share", [](Exchange& self, const Extents& extents) { self.share(spans_at(extents)); }, kWithoutGil)
      .def(
          "swap",
          [](Exchange& self, const Extents& sends, const Extents& receives, uint64_t longest) {
            self.swap(spans_at(sends), spans_at(receives), longest);
          },
          kWithoutGil)
      .def("members", &Exchange::members)
      .def("most_bytes", &Exchange::most_bytes)
      .def(
          "add_up",
          [](Exchange& self, uintptr_t values, int64_t count, DType dtype, float scale) {
            self.add_up(at(values), count, dtype, 1, scale);
          },
          kWithoutGil)
      .def("use_device", &Exchange::use_device)
      .def("reroute", &Exchange::reroute)
      .def("relocate", &Exchange::relocate)
      .def("commit", &Exchange::commit, kWithoutGil)
      .def("confirm_step", &Exchange::confirm_step, kWithoutGil)
      .def("end_step", &Exchange::end_step, kWithoutGil)
      .def("abort_step", &Exchange::abort_step, kWithoutGil)
      .def("counters", [](const Exchange& self) {
        const Counters counters = self.counters();
        return std::tuple(counters.sent_per_key, counters.received_per_key, counters.sent_per_rank,
                          counters.bytes_sent);
      });
}

void bind_xla(nb::module_& module) {
  nb::class_<XlaGpu>(module, "XlaGpu")
      .def(nb::new_([](const std::map<std::string, uintptr_t>& driver, uintptr_t context,
                       const std::vector<uintptr_t>& heaps, uintptr_t pinned, int64_t table_bytes) {
        return std::make_shared<XlaGpu>(driver, context, heaps, pinned, table_bytes);
      }))
      .def("set_kernels", &XlaGpu::set_kernels)
      .def("close", &XlaGpu::close, kWithoutGil);
  nb::class_<XlaRanks>(module, "XlaRanks")
      .def(nb::new_([](const std::vector<std::shared_ptr<Grid>>& grids,
                       const std::vector<std::shared_ptr<XlaGpu>>& gpus, const Layout& layout,
                       double step_timeout) { return XlaRanks::make(grids, gpus, layout, Seconds(step_timeout)); }))
      .def_prop_ro("handle", &XlaRanks::handle);
  module.def("xla_targets", [] {
    const XlaTargets targets = xla_targets();
    return std::tuple(nb::capsule(targets.type_id), nb::capsule(targets.type_info), nb::capsule(targets.instantiate),
                      nb::capsule(targets.execute));
  });
  module.def("xla_gpu_exchange", [](bool has_streams) { return nb::capsule(xla_gpu_exchange(has_streams)); });
  module.def("end_xla_program", end_xla_program);
  module.def("add_xla_kernel", add_xla_kernel);
  module.def("xla_launcher", [](bool has_streams) { return nb::capsule(xla_launcher(has_streams)); });
}

}  // namespace

NB_MODULE(_native, module) {
  // A rank that is still open at exit is no leak worth a warning.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  bind_transports(module);
  bind_grid(module);
  bind_exchange(module);
  bind_engine(module);
  bind_xla(module);
}
