// Checking a batch, and taking it through the operations in passes.
#include <algorithm>
#include <stdexcept>
#include <string>

#include "../arrays.h"
#include "operations.h"

namespace pim {
namespace {

using std::to_string;

void check_sequences(const Ragged& batch, int64_t pages) {
  const int32_t* starts = batch.query_starts;
  if (starts[0] != 0 || starts[batch.sequences] != batch.tokens ||
      !std::is_sorted(starts, starts + batch.sequences + 1))
    throw std::invalid_argument("query_starts must rise from 0 to the " + to_string(batch.tokens) + " tokens.");
  for (int64_t sequence = 0; sequence < batch.sequences; ++sequence) {
    const int64_t length = batch.context_lengths[sequence], used = divide_up(length, kPageTokens);
    const int32_t* own = batch.block_table + sequence * batch.pages_per_sequence;
    if (length < starts[sequence + 1] - starts[sequence] || used > batch.pages_per_sequence ||
        std::any_of(own, own + used, [&](int64_t page) { return page < 0 || page >= pages; }))
      throw std::invalid_argument("Sequence " + to_string(sequence) + " has the context length " + to_string(length) +
                                  ". That must count its new tokens too, and block_table must name one of the " +
                                  to_string(pages) + " pages for every " + to_string(kPageTokens) + " of them.");
  }
  for (int64_t i = 0; i < batch.logits; ++i)
    if (batch.logit_rows[i] <= (i ? batch.logit_rows[i - 1] : -1) || batch.logit_rows[i] >= batch.tokens)
      throw std::invalid_argument("logit_rows must name some of the " + to_string(batch.tokens) + " tokens, in order.");
}

void check_ids(const Ragged& batch, int64_t known) {
  for (const int64_t id : std::span(batch.ids, batch.tokens))
    if (id < 0 || id >= known)
      throw std::out_of_range("The token id " + to_string(id) + " is out of range, since the model has " +
                              to_string(known) + " embeddings. Use the model's own tokenizer.");
}

}  // namespace

void run_step(std::span<const Operation> operations, const Ragged& batch, const Site& site, Relay relay, int threads,
              const std::function<void()>& between) {
  check_sequences(batch, site.pages);
  for (const Operation& operation : operations)
    if (const auto* embed = std::get_if<Embed>(&operation)) check_ids(batch, embed->table.outputs);

  const int64_t *kept = batch.logit_rows, *last = kept + batch.logits;
  for (int64_t first = 0, sequence = 0; first < batch.tokens;) {
    const int64_t left = batch.tokens - first, count = divide_up(left, divide_up(left, site.capacity));
    const int64_t* end = std::lower_bound(kept, last, first + count);
    char* result = site.result + (kept - batch.logit_rows) * site.result_row_bytes;
    Pass pass{batch, site.pools, relay, threads, site.arena, result, site.capacity, first, count, {kept, end}, {}, {}};
    for (int64_t token = first; token < first + count; ++token) {
      while (batch.query_starts[sequence + 1] <= token) ++sequence;
      pass.sequences.push_back(sequence);
      pass.places.push_back(batch.context_lengths[sequence] - (batch.query_starts[sequence + 1] - token));
    }
    for (const Operation& operation : operations) {
      if (pass.tokens == 0) break;
      std::visit([&](const auto& each) { each.run(pass); }, operation);
      between();
    }
    first += count, kept = end;
  }
}

void Exchange::run(Pass& pass) const {
  if (!pass.relay.function) return;
  if (!pass.relay.function(pass.relay.context, layer, pass.at(x, 0), pass.at<int64_t>(ids, 0),
                           pass.at<float>(weights, 0), pass.tokens, pass.at(out, 0)))
    throw RelayFailed{};
}

void Keep::run(Pass& pass) const {
  for (const View& buffer : buffers)
    for (int64_t row = 0; const int64_t token : pass.kept)
      if (const int64_t to = row++, from = token - pass.first; to != from)
        std::memcpy(pass.at(buffer, to), pass.at(buffer, from), buffer.row_bytes);
  pass.tokens = pass.kept.size();
}

}  // namespace pim
