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

/* Where a rank's slot holds its data for another. Two ranks use the same place, so that each writes
 * to memory that it has just read. */
static size_t lane_for(const struct call *call, int from, int to) {
  return (to - from + call->size - 1) % call->size * lane_bytes(call);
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
      if (rank != call->rank)
        publish(call, lane_for(call, call->rank, rank), part(pieces[rank], start, lane));
    TRY(step(call));
    struct span own = part(pieces[call->rank], start, lane);
    const char *parts[call->size];
    for (int rank = 0; rank < call->size; rank++)
      parts[rank] =
          rank == call->rank ? own.data : slot_of(call, rank) + lane_for(call, rank, call->rank);
    if (own.bytes) fastest(kernel)(out + start, NULL, parts, call->size, own.bytes);
  } while ((start += lane) < longest);
  return finish(call);
}

bool overlaps(const struct span *some, int count, struct span other) {
  uintptr_t start = (uintptr_t)other.data, end = start + other.bytes;
  for (int i = 0; other.bytes && i < count; i++) {
    uintptr_t at = (uintptr_t)some[i].data;
    if (some[i].bytes && at < end && start < at + some[i].bytes) return true;
  }
  return false;
}

/* One member's part in a move. It has one piece for all ranks, or one for each. */
struct move {
  const struct span *pieces, *outs;
  bool scatters;
  size_t longest, received;
};

static struct span piece(const struct move *move, int rank) {
  return move->pieces[move->scatters ? rank : 0];
}

/* Writing a large result past the caches saves reading its place from main memory first. */
static void deliver(const struct move *move, struct span to, char *from) {
  if (move->received > CACHED_BYTES && !overlaps(&to, 1, (struct span){from, to.bytes}))
    copy_past_caches(to, from);
  else get(to, from);
}

static enum status copy_twice(const struct call *call, const struct move *move) {
  size_t most = move->scatters ? lane_bytes(call) : chunk_bytes(call), start = 0;
  int me = call->rank;
  do {
    struct span own = part(piece(move, me), start, most);
    if (!move->scatters) publish(call, 0, own);
    for (int rank = 0; move->scatters && rank < call->size; rank++)
      if (rank != me) publish(call, lane_for(call, me, rank), part(piece(move, rank), start, most));
    TRY(step(call));
    deliver(move, part(move->outs[me], start, most), own.data);
    for (int rank = 0; rank < call->size; rank++) {
      if (rank == me) continue;
      char *from = (char *)slot_of(call, rank) + (move->scatters ? lane_for(call, rank, me) : 0);
      deliver(move, part(move->outs[rank], start, most), from);
    }
  } while ((start += most) < move->longest);
  return DONE;
}

/* What a member publishes before a large move. With the process id 0 it wants the slots. */
struct offer {
  struct process process;
  const char *pieces[];
};

/* Every member reads its pieces from where the others hold them. If any cannot, all leave `*moved`
 * false, with their pieces unchanged. */
static enum status copy_once(const struct call *call, const struct move *move, bool *moved) {
  bool has_read = true;
  for (int i = 1; has_read && i < call->size; i++) {
    int rank = (call->rank + i) % call->size;
    const struct offer *offer = (const struct offer *)slot_of(call, rank);
    has_read = read_from(&offer->process, offer->pieces[call->rank], move->outs[rank]);
  }
  deliver(move, move->outs[call->rank], piece(move, call->rank).data);
  *own_slot(call) = has_read;
  TRY(step(call));
  for (int rank = 0; rank < call->size; rank++)
    if (rank != call->rank && !*slot_of(call, rank)) has_read = false;
  /* A member that gave up in the step before may have changed its pieces while they were read.
   * It never posts this one. */
  TRY(step(call));
  if (!(*moved = has_read)) history(call)->process.id = 0;
  return DONE;
}

/* Rank 0 chooses the way, by its trials with moves in which it had the same part. */
static enum status move_large(const struct call *call, const struct move *move) {
  struct history *past = history(call);
  struct trials *trials = move->scatters                   ? &past->exchanging
                          : move->received > move->longest ? &past->gathering
                          : move->received                 ? &past->receiving
                                                           : &past->sending;
  bool once = past->process.id && (call->rank || takes_other_way(trials, move->longest));
  for (int rank = 0; once && rank < call->size; rank++) {
    bool stays = rank == call->rank && move->outs[rank].data == piece(move, rank).data;
    once = stays || !overlaps(move->pieces, move->scatters ? call->size : 1, move->outs[rank]);
  }
  if (progress(call) % 2 == 0) {
    struct offer *offer = (struct offer *)own_slot(call);
    offer->process = once ? past->process : (struct process){0};
    for (int rank = 0; rank < call->size; rank++) offer->pieces[rank] = piece(move, rank).data;
  }
  TRY(step(call));
  for (int rank = 0; rank < call->size; rank++)
    once &= rank == call->rank || ((const struct offer *)slot_of(call, rank))->process.id;
  uint64_t start = now();
  bool moved = false;
  if (once) TRY(copy_once(call, move, &moved));
  if (!moved) TRY(copy_twice(call, move));
  learn(trials, move->longest, once, now() - start);
  return DONE;
}

static enum status run_move(const struct call *call, struct move move) {
  for (int rank = 0; rank < call->size; rank++) move.received += move.outs[rank].bytes;
  /* Without a core for each member copying once is no quicker, and timing it measures the waits. */
  bool is_large = call->size > 1 && move.longest >= WORTH_TRYING && !call->waiter.oversubscribed;
  TRY(begin(call));
  TRY((is_large ? move_large : copy_twice)(call, &move));
  return finish(call);
}

enum status all_gather(const struct call *call, struct span source, const struct span *outs,
                       size_t longest) {
  return run_move(call, (struct move){&source, outs, false, longest, 0});
}

enum status all_to_all(const struct call *call, const struct span *pieces, const struct span *outs,
                       size_t longest) {
  return run_move(call, (struct move){pieces, outs, true, longest, 0});
}
