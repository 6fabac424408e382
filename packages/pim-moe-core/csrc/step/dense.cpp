// The matmuls of a step, and what happens to each row between them.
#include <cmath>

#include "../job.h"
#include "../packing.h"
#include "operations.h"

namespace pim {
namespace {

constexpr int kPiece = 256;

// Calls `body` with room for some floats of a row, where they begin, and how many they are.
template <class Body>
void in_pieces(int width, Body body) {
  alignas(64) float values[kPiece];
  for (int first = 0; first < width; first += kPiece) body(values, first, std::min(kPiece, width - first));
}

template <class Body>
void for_each_head(const Pass& pass, const View& view, Body body) {
  pass.for_each_token(int64_t{view.heads} * view.width, [&](int64_t token) {
    for (int head = 0; head < view.heads; ++head) body(token, head);
  });
}

// Sets `out`'s columns from `first` on to scale * values, or adds that. It spoils the values.
void put(const Pass& pass, const View& out, int64_t token, int head, int64_t first, float* values, int count,
         float scale = 1, bool adds = false) {
  char* to = element(*out.kernels, pass.at(out, token, head), first);
  if (adds) return out.kernels->accumulate(reinterpret_cast<float*>(to), values, scale, count);
  for (int i = 0; i < count && scale != 1; ++i) values[i] *= scale;
  out.kernels->narrow(to, values, count);
}

}  // namespace

std::vector<float> widened(Numbers numbers, int64_t count) {
  std::vector<float> values(numbers.at ? count + 16 : 0);
  if (numbers.at) numbers.kernels->widen(values.data(), numbers.at, count);
  return values;
}

void Embed::run(Pass& pass) const {
  for_each_head(pass, out, [&](int64_t token, int) {
    const int64_t id = pass.batch.ids[pass.first + token];
    in_pieces(out.width, [&](float* values, int first, int count) {
      if (table.packing.count) {
        // Through the model's dtype, as its own embedding gives them.
        alignas(64) float rounded[kPiece];
        expand_rows(table.stored, table, 0, {id, 1}, {first, count}, packed_row(table, 0, id), rounded);
        table.stored.widen(values, rounded, count);
      } else {
        const auto* matrix = reinterpret_cast<const void*>(table.addresses[0]);
        table.stored.widen(values, element(table.stored, matrix, id * table.inputs + first), count);
      }
      put(pass, out, token, 0, first, values, count, scale);
    });
  });
}

void Copy::run(Pass& pass) const {
  for_each_head(pass, x, [&](int64_t token, int head) {
    in_pieces(x.width, [&](float* values, int first, int count) {
      x.kernels->widen(values, element(*x.kernels, pass.at(x, token, head), first), count);
      put(pass, out, token, head, first, values, count, scale, adds);
    });
  });
}

void Normalize::run(Pass& pass) const {
  for_each_head(pass, x, [&](int64_t token, int head) {
    const float* row = pass.at<float>(x, token, head);
    // Side by side, so that no sum waits for the one before.
    float squares[16] = {}, total = 0;
    int k = 0;
    for (; k + 16 <= x.width; k += 16)
      for (int i = 0; i < 16; ++i) squares[i] += row[k + i] * row[k + i];
    for (; k < x.width; ++k) total += row[k] * row[k];
    for (const float each : squares) total += each;
    const float factor = 1 / std::sqrt(total / x.width + epsilon);
    in_pieces(x.width, [&](float* values, int first, int count) {
      weight.kernels->widen(values, element(*weight.kernels, weight.at, first), count);
      for (int i = 0; i < count; ++i) values[i] *= row[first + i] * factor;
      put(pass, out, token, head, first, values, count);
    });
  });
}

void Angles::run(Pass& pass) const {
  constexpr int kCostOfSine = 32;
  const int half = out.width / 2;
  const std::vector<float> rates = widened(frequencies, half);
  pass.for_each_token(kCostOfSine * out.width, [&](int64_t token) {
    float *cosines = pass.at<float>(out, token), *sines = cosines + half;
    for (int i = 0; i < half; ++i) {
      const float angle = float(pass.batch.positions[pass.first + token]) * rates[i];
      cosines[i] = std::cos(angle) * scale, sines[i] = std::sin(angle) * scale;
    }
  });
}

void Rotate::run(Pass& pass) const {
  const int half = x.width / 2;
  for_each_head(pass, x, [&](int64_t token, int head) {
    const float *row = pass.at<float>(x, token, head), *cosines = pass.at<float>(angles, token),
                *sines = cosines + half;
    alignas(64) float turned[kMostRotated];
    for (int i = 0; i < half; ++i) {
      const float a = row[interleaved ? 2 * i : i], b = row[interleaved ? 2 * i + 1 : half + i];
      turned[i] = a * cosines[i] - b * sines[i], turned[half + i] = b * cosines[i] + a * sines[i];
    }
    put(pass, out, token, head, 0, turned, x.width);
  });
}

void Swiglu::run(Pass& pass) const {
  for_each_head(pass, gate, [&](int64_t token, int head) {
    in_pieces(gate.width, [&](float* values, int first, int count) {
      alignas(64) float ups[kPiece];
      gate.kernels->widen(values, pass.at<float>(gate, token, head) + first, count);
      up.kernels->widen(ups, pass.at<float>(up, token, head) + first, count);
      gate.kernels->swiglu(values, ups, count, {}, nullptr);
      put(pass, out, token, head, first, values, count);
    });
  });
}

// A head is an expert that all tokens choose.
void Multiply::run(Pass& pass) const {
  std::vector<int32_t> offsets(x.heads + 1);
  for (int head = 0; head <= x.heads; ++head) offsets[head] = head * pass.tokens;
  const Route route{pass.tokens, x.heads, x.heads, offsets.back(), offsets.data(), nullptr, nullptr};
  const Job job({*x.kernels, pass.threads}, route, matrices);
  job.team().run([&](Worker& worker) {
    job.for_each_tile(job.blocks(), [&](const Tile& tile) {
      const Block& block = *tile.block;
      const int head = block.expert, start = offsets[head];
      const Packed inputs = job.gather_by(worker, block, [&](int place) { return pass.at(x, place - start, head); });
      const int stride = job.multiply(worker, worker.tile, inputs, *block.first, tile, job.weights_after(tile));
      for (int row = 0; row < block.rows; ++row)
        put(pass, outs[block.first - matrices.data()], block.place - start + row, head, tile.column,
            worker.tile + row * stride, tile.columns, scale, adds);
    });
  });
}

}  // namespace pim
