/* The collectives, as steps through the slots. Every reduction combines in rank order. */
#include <string.h>

#include "core.h"

/* A chunk that stays in a core's cache between being written and being read. */
#define CHUNK ((size_t)1 << 17)
/* Up to this many bytes read by each member, saving a step is worth repeating the arithmetic. */
#define REPEATED_BYTES ((size_t)1 << 16)
/* Larger arrays are taken to be out of the caches. Prefetching cached ones only costs time. */
#define CACHED_BYTES ((size_t)1 << 23)
#define BETWEEN_PREFETCHES 512
#define RESULT_PREFETCH_DISTANCE 8192

#define TRY(expression)                   \
  do {                                    \
    enum status status_ = (expression);   \
    if (status_ != DONE) return status_;  \
  } while (0)

/* Without a core for each member a step costs a round of context switches, so steps are few. */
static size_t chunk_bytes(const struct call *call) {
  return call->waiter.oversubscribed ? SLOT : CHUNK;
}

/* The share of a slot that holds the data for one rank. */
static size_t lane_bytes(const struct call *call) {
  return smaller(chunk_bytes(call), SLOT / call->size / 64 * 64);
}

/* At most `most` bytes of a span, from `start` on. */
static struct span part(struct span span, size_t start, size_t most) {
  if (start >= span.bytes) return (struct span){NULL, 0};
  return (struct span){span.data + start, smaller(span.bytes - start, most)};
}

/* In a group of one nobody would read the slot, and it may be in another member's hands. A
 * call that resumes has filled it already. */
static void publish(const struct call *call, size_t offset, struct span from) {
  if (from.bytes && call->size > 1 && progress(call) % 2 == 0)
    memcpy(own_slot(call) + offset, from.data, from.bytes);
}

static void get(struct span to, const char *from) {
  if (to.bytes && to.data != from) memmove(to.data, from, to.bytes);
}

/* Combines `own` with what the other ranks' slots hold at `offset`. */
static void combine(const struct call *call, kernel_function *kernel, struct span own,
                    size_t offset, char *out, char *copy) {
  const char *parts[call->size];
  for (int rank = 0; rank < call->size; rank++)
    parts[rank] = rank == call->rank ? own.data : slot_of(call, rank) + offset;
  kernel(out, copy, parts, call->size, own.bytes);
}

/* The operands of an all-reduce are treated as one long array. A `run` walks over a range of it,
 * and stops at the end of each operand. `offset` counts from the start of the range. */
struct run {
  const struct operand *first, *operand;
  size_t start, end, offset;
  struct span in;
  char *out;
};

static struct run runs(const struct operand *operands, int count, size_t start, size_t bytes) {
  int low = 0, high = count - 1;
  while (low < high) {
    int middle = (low + high) / 2;
    if (operands[middle].end > start) high = middle;
    else low = middle + 1;
  }
  size_t end = smaller(start + bytes, operands[count - 1].end);
  return (struct run){.first = operands, .operand = operands + low, .start = start, .end = end};
}

static bool next(struct run *run) {
  run->offset += run->in.bytes;
  size_t at = run->start + run->offset;
  if (at >= run->end) return false;
  while (run->operand->end <= at) run->operand++;
  const struct operand *operand = run->operand;
  size_t within = at - (operand == run->first ? 0 : operand[-1].end);
  run->in = (struct span){(char *)operand->in + within, smaller(operand->end, run->end) - at};
  run->out = operand->out ? operand->out + within : NULL;
  return true;
}

/* Combining waits for the other cores' caches and leaves main memory idle, so meanwhile this fetches
 * the next chunk and the place of the result. A prefetch past the end of an array is harmless. */
static void combine_and_prefetch(const struct call *call, kernel_function *kernel, struct run run) {
  for (size_t at = 0; at < run.in.bytes; at += BETWEEN_PREFETCHES) {
    uintptr_t in = (uintptr_t)run.in.data + at + chunk_bytes(call);
    uintptr_t out = (uintptr_t)run.out + at + RESULT_PREFETCH_DISTANCE;
    for (size_t line = 0; line < BETWEEN_PREFETCHES; line += 64) {
      __builtin_prefetch((void *)(in + line), 0, 2);
      if (run.out != run.in.data) __builtin_prefetch((void *)(out + line), 1, 2);
    }
    combine(call, kernel, part(run.in, at, BETWEEN_PREFETCHES), run.offset + at, run.out + at, NULL);
  }
}

/* Every member reduces everything. */
static enum status reduce_whole(const struct call *call, kernel_function *kernel,
                                const struct operand *operands, int count) {
  size_t chunk = chunk_bytes(call), start = 0;
  bool prefetches = operands[count - 1].end > CACHED_BYTES && !call->waiter.oversubscribed;
  do {
    struct run all = runs(operands, count, start, chunk);
    for (struct run run = all; next(&run);) publish(call, run.offset, run.in);
    TRY(step(call));
    for (struct run run = all; next(&run);) {
      if (run.out && prefetches) combine_and_prefetch(call, kernel, run);
      else if (run.out) combine(call, kernel, run.in, run.offset, run.out, NULL);
    }
  } while ((start += chunk) < operands[count - 1].end);
  return finish(call);
}

/* Every member reduces one lane of each chunk. A step carries the inputs of one chunk in the
 * other ranks' lanes, and this member's result for the chunk before in its own. */
static enum status reduce_by_lanes(const struct call *call, kernel_function *kernel,
                                   const struct operand *operands, int count) {
  size_t total = operands[count - 1].end;
  size_t lane = smaller(lane_bytes(call), (total / call->size / 64 + 1) * 64);
  size_t chunk = lane * call->size, mine = lane * call->rank;
  for (size_t start = 0; start < total + chunk; start += chunk) {
    for (size_t at = 0; at < chunk; at += lane)
      for (struct run run = runs(operands, count, start + at, lane); at != mine && next(&run);)
        publish(call, at + run.offset, run.in);
    TRY(step(call));
    for (struct run run = runs(operands, count, start + mine, lane); next(&run);)
      combine(call, kernel, run.in, mine + run.offset, own_slot(call) + mine + run.offset, run.out);
    for (int rank = 0; start && rank < call->size; rank++) {
      struct run run = runs(operands, count, start - chunk + rank * lane, lane);
      while (rank != call->rank && next(&run))
        if (run.out) memcpy(run.out, slot_of(call, rank) + rank * lane + run.offset, run.in.bytes);
    }
  }
  return finish(call);
}

enum status all_reduce(const struct call *call, const struct kernel *kernel,
                       const struct operand *operands, int count) {
  TRY(begin(call));
  bool by_lanes = call->size > (kernel->costly ? 1 : 2) &&
                  operands[count - 1].end * call->size > REPEATED_BYTES;
  return (by_lanes ? reduce_by_lanes : reduce_whole)(call, fastest(kernel), operands, count);
}

enum status reduce_scatter(const struct call *call, const struct kernel *kernel,
                           const struct span *pieces, char *out) {
  size_t lane = lane_bytes(call), longest = 0, start = 0;
  for (int rank = 0; rank < call->size; rank++)
    if (pieces[rank].bytes > longest) longest = pieces[rank].bytes;
  TRY(begin(call));
  do {
    for (int rank = 0; rank < call->size; rank++)
      if (rank != call->rank) publish(call, rank * lane, part(pieces[rank], start, lane));
    TRY(step(call));
    struct span own = part(pieces[call->rank], start, lane);
    if (own.bytes) combine(call, fastest(kernel), own, call->rank * lane, out + start, NULL);
  } while ((start += lane) < longest);
  return finish(call);
}

enum status all_gather(const struct call *call, struct span source, const struct span *outs,
                       size_t longest) {
  size_t chunk = chunk_bytes(call), start = 0;
  TRY(begin(call));
  do {
    struct span own = part(source, start, chunk);
    publish(call, 0, own);
    TRY(step(call));
    get(part(outs[call->rank], start, chunk), own.data);
    for (int rank = 0; rank < call->size; rank++)
      if (rank != call->rank) get(part(outs[rank], start, chunk), slot_of(call, rank));
  } while ((start += chunk) < longest);
  return finish(call);
}

enum status all_to_all(const struct call *call, const struct span *pieces, const struct span *outs,
                       size_t longest) {
  size_t lane = lane_bytes(call), start = 0;
  TRY(begin(call));
  do {
    for (int rank = 0; rank < call->size; rank++)
      if (rank != call->rank) publish(call, rank * lane, part(pieces[rank], start, lane));
    TRY(step(call));
    get(part(outs[call->rank], start, lane), part(pieces[call->rank], start, lane).data);
    for (int rank = 0; rank < call->size; rank++)
      if (rank != call->rank)
        get(part(outs[rank], start, lane), slot_of(call, rank) + call->rank * lane);
  } while ((start += lane) < longest);
  return finish(call);
}
