// The FFI calls. fng/jax/_ranks.py makes them, and has checked their shapes and dtypes. Integers are int32.
#include <atomic>

#include "worker.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace fng {
namespace {

// XLA's own description of a buffer ends with the handler, and the memory only with the future.
struct Array {
  explicit Array(const ffi::AnyBuffer& buffer)
      : data(static_cast<std::byte*>(buffer.untyped_data())),
        bytes(buffer.size_bytes()),
        count(buffer.element_count()),
        rows(buffer.dimensions().size() ? buffer.dimensions()[0] : 1),
        width(buffer.dimensions().size() ? buffer.dimensions().back() : 1),
        dtype(buffer.element_type() == ffi::DataType::BF16  ? DType::kBFloat16
              : buffer.element_type() == ffi::DataType::F16 ? DType::kFloat16
                                                            : DType::kFloat32) {}

  float* floats() const { return reinterpret_cast<float*>(data); }
  int32_t* integers() const { return reinterpret_cast<int32_t*>(data); }
  std::vector<int64_t> widened() const { return {integers(), integers() + count}; }
  // Those that are missing become -1.
  void fill(const std::vector<int64_t>& values) const {
    std::fill(std::ranges::copy(values, integers()).out, integers() + count, -1);
  }
  void clear_from(int64_t row) const {
    if (row < rows) std::memset(data + bytes / rows * row, 0, bytes / rows * (rows - row));
  }

  std::byte* data;
  int64_t bytes, count, rows, width;
  DType dtype;
};
using Arrays = std::vector<Array>;

std::vector<int64_t> look_up(const Array& ids, const Array& table) {
  using std::to_string;
  std::vector<int64_t> keys = ids.widened();
  for (int64_t& key : keys) {
    const int64_t id = key;
    if (id < -1 || id >= table.count)
      throw std::invalid_argument("A token has the id " + to_string(id) + ". Use ids from 0 to " +
                                  to_string(table.count - 1) + ", or -1 for an unused slot.");
    if (id >= 0 && (key = table.integers()[id]) < 0)
      throw std::invalid_argument("A token has the id " + to_string(id) +
                                  ", which no healthy rank holds. Keep a healthy copy of each.");
  }
  return keys;
}

// x, ids, weights, table -> rows, local keys, weights, keys, origins
void dispatch(Exchange& exchange, int64_t per_rank, const Arrays& in, const Arrays& out) {
  const Array &x = in[0], &rows = out[0];
  exchange.reformat(x.width, in[1].width, x.dtype, per_rank);
  const std::vector<int64_t> keys = look_up(in[1], in[3]);
  const Source source{x.data, keys.data(), in[2].floats(), x.rows};
  Shipment shipment = exchange.dispatch(source, x.dtype, -1);
  if (shipment.rows > rows.rows) throw std::invalid_argument("More rows arrived than fit. Use one shape on all ranks.");
  std::vector<int64_t> arrived(shipment.rows * in[1].width), origins(shipment.rows);
  exchange.receive(shipment, source, {rows.data, arrived.data(), out[2].floats(), shipment.rows});
  shipment.write_origins(origins.data());
  rows.clear_from(shipment.rows);
  out[1].fill(arrived);
  out[2].clear_from(shipment.rows);
  out[3].fill(keys);
  out[4].fill(origins);
}

// The first inputs are keys, origins and rows.
Shipment restore(Exchange& exchange, int64_t per_rank, const Arrays& in) {
  exchange.reformat(in[2].width, in[0].width, in[2].dtype, per_rank);
  return exchange.restore({nullptr, in[0].widened().data(), nullptr, in[0].rows}, in[1].widened(), 0, in[2].dtype);
}

void combine(Exchange& exchange, int64_t per_rank, const Arrays& in, const Arrays& out) {
  Shipment shipment = restore(exchange, per_rank, in);
  exchange.combine(shipment, in[2].data, out[0].data);
}

void combine_backward(Exchange& exchange, int64_t per_rank, const Arrays& in, const Arrays& out) {
  Shipment shipment = restore(exchange, per_rank, in);
  exchange.combine_backward(shipment, in[2].data, out[0].data);
  out[0].clear_from(shipment.rows);
}

void dispatch_backward(Exchange& exchange, int64_t per_rank, const Arrays& in, const Arrays& out) {
  Shipment shipment = restore(exchange, per_rank, in);
  std::vector<int64_t> keys = in[0].widened();
  exchange.dispatch_backward(shipment, {shipment.dtype, true, true},
                             {in[2].data, nullptr, in[3].floats(), shipment.rows},
                             {out[0].data, keys.data(), out[1].floats(), in[0].rows});
}

// In place.
void add_up(Exchange& exchange, int64_t stride, const Arrays&, const Arrays& out) {
  exchange.add_up(out[0].data, out[0].count, out[0].dtype, stride, 1);
}

using Body = void (*)(Exchange&, int64_t, const Arrays&, const Arrays&);
constexpr std::pair<std::string_view, Body> kBodies[] = {{"dispatch", dispatch},
                                                         {"combine", combine},
                                                         {"combine_backward", combine_backward},
                                                         {"dispatch_backward", dispatch_backward},
                                                         {"add_up", add_up}};

// One call in a compiled program, shared by its devices.
struct Call {
  static ffi::TypeId id;

  std::shared_ptr<XlaRanks> ranks;
  Body body;
  int64_t argument, number;
};
ffi::TypeId Call::id = {};

// XLA compiles on threads of its own.
std::atomic<int64_t> calls_in_program = 0;

ffi::ErrorOr<std::unique_ptr<Call>> instantiate(int64_t handle, std::string_view kind, int64_t argument) {
  const auto ranks = XlaRanks::find(handle);
  for (const auto& [name, body] : kBodies)
    if (ranks && name == kind) return std::make_unique<Call>(ranks, body, argument, calls_in_program++);
  return ffi::Unexpected(ffi::Error::InvalidArgument("The ranks of this program are gone. Trace it again."));
}

// The first argument is the rank.
ffi::Future execute(Call* call, ffi::RunId run, ffi::Dictionary, ffi::RemainingArgs arguments,
                    ffi::RemainingRets results) {
  ffi::Promise promise;
  ffi::Future future(promise);
  Arrays in, out;
  for (size_t i = 1; i < arguments.size(); ++i) in.emplace_back(*arguments.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) out.emplace_back(**results.get<ffi::AnyBuffer>(i));
  XlaWorker* worker = call->ranks->worker(*Array(*arguments.get<ffi::AnyBuffer>(0)).integers());
  if (!worker) {
    promise.SetError(ffi::Error::InvalidArgument("This device's rank is in another process. Use the ranks' own mesh."));
    return future;
  }
  worker->queue({call->number, run.run_id,
                 [body = call->body, argument = call->argument, in, out](Exchange& exchange) {
                   body(exchange, argument, in, out);
                 },
                 [promise](const char* error) mutable {
                   error ? promise.SetError(ffi::Error::Internal(error)) : promise.SetAvailable();
                 }});
  return future;
}

XLA_FFI_DEFINE_HANDLER(
    kInstantiate, instantiate,
    ffi::Ffi::BindInstantiate().Attr<int64_t>("handle").Attr<std::string_view>("kind").Attr<int64_t>("argument"));
XLA_FFI_DEFINE_HANDLER(
    kExecute, execute,
    ffi::Ffi::Bind().Ctx<ffi::State<Call>>().Ctx<ffi::RunId>().Attrs().RemainingArgs().RemainingRets());

}  // namespace

XlaTargets xla_targets() {
  static ffi::TypeInfo info = ffi::MakeTypeInfo<Call>();
  return {&Call::id, &info, reinterpret_cast<void*>(kInstantiate), reinterpret_cast<void*>(kExecute)};
}

void end_xla_program() { calls_in_program = 0; }

}  // namespace fng
