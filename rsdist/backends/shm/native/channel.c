/* The step: members of a group publish a slot each, and compare their calls.
 *
 * Steps are counted for each pair of members, so groups may overlap and change from call to call.
 * A member alternates between two slots. That is enough within a group: before it comes back to a
 * slot, every reader has posted the step in between. When the group changes, it first waits until
 * the members of the previous one have finished their call. */
#include <stdlib.h>
#include <string.h>

#include "core.h"

/* What one member tells another in a step. Each pair alternates between two. */
struct notice {
  _Alignas(64) struct counter posted;
  uint32_t slot;
  uint64_t fingerprint, assumption;
};

struct pair {
  _Alignas(128) struct notice notices[2];
  _Alignas(128) struct counter finished; /* How many of the pair's calls the writer has left. */
};

struct link {
  uint32_t steps, calls;
  const char *slot;
};

struct endpoint {
  char *slots;
  struct pair *pairs;
  int members, member, previous_size;
  uint32_t progress;
  bool in_first_step;
  uint64_t waiting;
  struct history history;
  int *previous; /* The members of the last call. */
  struct link links[];
};

size_t channel_bytes(int members) {
  size_t pairs = (size_t)members * members * sizeof(struct pair);
  return members * 2 * SLOT + (pairs + 4095) / 4096 * 4096;
}

struct endpoint *open_endpoint(char *channel, int members, int member) {
  struct endpoint *endpoint =
      calloc(1, sizeof *endpoint + members * (sizeof(struct link) + sizeof(int)));
  if (!endpoint) return NULL;
  endpoint->slots = channel;
  endpoint->pairs = (struct pair *)(channel + members * 2 * SLOT);
  endpoint->members = members;
  endpoint->member = member;
  endpoint->previous = (int *)(endpoint->links + members);
  identify(&endpoint->history.process);
  return endpoint;
}

static struct pair *pair(const struct endpoint *endpoint, int writer, int reader) {
  return &endpoint->pairs[(size_t)writer * endpoint->members + reader];
}

/* Where `writer` tells `reader` of their latest step. */
static struct notice *notice(const struct endpoint *endpoint, int writer, int reader) {
  uint32_t steps = endpoint->links[writer == endpoint->member ? reader : writer].steps;
  return &pair(endpoint, writer, reader)->notices[steps % 2];
}

/* How often the notice of the latest step with `other` has been used. */
static uint32_t uses(const struct endpoint *endpoint, int other) {
  return atomic_load_explicit(&notice(endpoint, endpoint->member, other)->posted.value,
                              memory_order_relaxed);
}

/* The slot for the next step. The members of a channel of two also trade slots after each use:
 * memory that a core has just read is quicker for it to write. */
static uint32_t next_slot(const struct endpoint *endpoint) {
  uint32_t steps = endpoint->progress / 2, trade = endpoint->members == 2 ? steps / 2 % 2 : 0;
  return 2 * (endpoint->member ^ trade) + steps % 2;
}

/* Only the first step waits for members that are late. Later ones wait for their copying. */
static enum status await(const struct call *call, struct counter *counter, uint32_t target,
                         int member) {
  if (has_reached(counter, target)) return DONE;
  if (!call->endpoint->in_first_step) return wait_for(counter, target, &call->waiter, member);
  uint64_t start = now();
  enum status status = wait_for(counter, target, &call->waiter, member);
  call->endpoint->waiting += now() - start;
  return status;
}

enum status begin(const struct call *call) {
  struct endpoint *endpoint = call->endpoint;
  size_t bytes = call->size * sizeof(int);
  endpoint->in_first_step = true;
  if (call->size == endpoint->previous_size && !memcmp(call->members, endpoint->previous, bytes))
    return DONE;
  for (int i = 0; i < endpoint->previous_size; i++) {
    int other = endpoint->previous[i];
    struct counter *finished = &pair(endpoint, other, endpoint->member)->finished;
    if (await(call, finished, endpoint->links[other].calls, other)) return ABORTED;
  }
  memcpy(endpoint->previous, call->members, bytes);
  endpoint->previous_size = call->size;
  return DONE;
}

char *own_slot(const struct call *call) {
  return call->endpoint->slots + next_slot(call->endpoint) * SLOT;
}

const char *slot_of(const struct call *call, int rank) {
  return call->endpoint->links[call->members[rank]].slot;
}

bool has_arrived(const struct call *call, int rank) {
  const struct endpoint *endpoint = call->endpoint;
  int other = call->members[rank];
  return has_reached(&notice(endpoint, other, endpoint->member)->posted, uses(endpoint, other));
}

uint32_t progress(const struct call *call) { return call->endpoint->progress; }

struct history *history(const struct call *call) { return &call->endpoint->history; }

uint64_t take_waiting(const struct call *call) {
  uint64_t waiting = call->endpoint->waiting;
  call->endpoint->waiting = 0;
  return waiting;
}

void count_call(struct tally *tally, const struct call *call, enum status status, uint64_t start,
                size_t bytes) {
  uint64_t all = now() - start, waiting = smaller(take_waiting(call), all);
  if (waiting) tally->waiting += waiting;
  tally->moving += all - waiting;
  if (status != DONE) return;
  tally->calls++;
  tally->bytes += bytes;
}

static void post(const struct call *call) {
  struct endpoint *endpoint = call->endpoint;
  for (int rank = 0; rank < call->size; rank++) {
    int other = call->members[rank];
    if (rank == call->rank) continue;
    endpoint->links[other].steps++;
    struct notice *mine = notice(endpoint, endpoint->member, other);
    mine->slot = next_slot(endpoint);
    mine->fingerprint = call->fingerprint, mine->assumption = call->assumption;
    advance(&mine->posted);
  }
  endpoint->progress++;
}

enum status step(const struct call *call) {
  struct endpoint *endpoint = call->endpoint;
  int me = endpoint->member;
  if (call->size == 1) return DONE;
  if (endpoint->progress % 2 == 0) post(call);
  enum status status = DONE;
  for (int rank = 0; rank < call->size; rank++) {
    int other = call->members[rank];
    if (other == me) continue;
    struct notice *theirs = notice(endpoint, other, me);
    if (await(call, &theirs->posted, uses(endpoint, other), other)) return ABORTED;
    if (theirs->fingerprint != call->fingerprint) status = MISMATCH;
    else if (theirs->assumption != call->assumption && status == DONE) status = OUTDATED;
    endpoint->links[other].slot = endpoint->slots + theirs->slot * SLOT;
  }
  endpoint->progress++;
  endpoint->in_first_step = false;
  return status;
}

enum status finish(const struct call *call) {
  struct endpoint *endpoint = call->endpoint;
  for (int rank = 0; rank < call->size; rank++) {
    int other = call->members[rank];
    /* With two members no other group exists that could overwrite a slot too early. */
    if (rank == call->rank || endpoint->members == 2) continue;
    endpoint->links[other].calls++;
    advance(&pair(endpoint, endpoint->member, other)->finished);
  }
  return DONE;
}
