/* The handler that XLA calls in place of a collective. runtime/compiled/plan.py writes its plan. */
#include "steps.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "xla_abi.h"

enum kind { ORDER, BARRIER, ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL, PERMUTE };

/* A plan is this header, the bytes of each operand, and then each group: its size, and an entry
 * for each of its ranks. */
struct plan {
  int64_t kind, kernel, channel, fingerprint, operands, bytes[];
};
struct entry {
  int64_t device, member, source; /* `source` is the rank that a PERMUTE receives from, or -1. */
};

/* One device's use of one channel. */
struct port {
  pthread_mutex_t in_use;
  struct endpoint *endpoint;
  const struct call *call;
  const struct ffi_string *description;
  struct stall stall; /* Guarded by `reports`. Its serial is 0 unless there is one. */
  int *awaited;
};

static struct {
  struct port *ports;
  int channels, members, first, count;
  bool oversubscribed;
} world;

/* Collectives hold `lifetime` for reading. */
static pthread_rwlock_t lifetime = PTHREAD_RWLOCK_INITIALIZER;
static pthread_mutex_t reports = PTHREAD_MUTEX_INITIALIZER;
static uint64_t stalls_reported;
static _Atomic bool failed;
static char failure[8192];

static void free_ports(void) {
  for (int i = 0; world.ports && i < world.channels * world.count; i++) {
    free(world.ports[i].endpoint);
    free(world.ports[i].awaited);
  }
  free(world.ports);
  world.ports = NULL;
}

bool open_world(char *memory, int channels, int members, int first, int count,
                bool oversubscribed) {
  pthread_rwlock_wrlock(&lifetime);
  pthread_mutex_lock(&reports);
  world.channels = channels, world.members = members, world.first = first, world.count = count;
  world.oversubscribed = oversubscribed;
  bool opened = (world.ports = calloc(channels * count, sizeof *world.ports));
  for (int i = 0; opened && i < channels * count; i++) {
    struct port *port = &world.ports[i];
    char *channel = memory + i / count * channel_bytes(members);
    pthread_mutex_init(&port->in_use, NULL);
    opened = (port->endpoint = open_endpoint(channel, members, first + i % count)) &&
             (port->awaited = calloc(members, sizeof(int)));
  }
  if (!opened) free_ports();
  failed = !opened;
  pthread_mutex_unlock(&reports);
  pthread_rwlock_unlock(&lifetime);
  return opened;
}

void fail_world(const char *message) {
  pthread_mutex_lock(&reports);
  if (!failed) snprintf(failure, sizeof failure, "%s", message);
  failed = true;
  pthread_mutex_unlock(&reports);
}

void close_world(void) {
  pthread_rwlock_wrlock(&lifetime);
  pthread_mutex_lock(&reports);
  free_ports();
  pthread_mutex_unlock(&reports);
  pthread_rwlock_unlock(&lifetime);
}

bool copy_stall(int port, struct stall *copy) {
  pthread_mutex_lock(&reports);
  const struct stall *stall = world.ports ? &world.ports[port].stall : NULL;
  size_t bytes = stall ? stall->awaited_count * sizeof(int) : 0;
  char *memory = stall && stall->serial ? malloc(bytes + stall->description_bytes) : NULL;
  if (memory) {
    *copy = *stall;
    copy->awaited = memcpy(memory, stall->awaited, bytes);
    copy->description = memcpy(memory + bytes, stall->description, stall->description_bytes);
  }
  pthread_mutex_unlock(&reports);
  return memory;
}

static void report(struct port *port, int member, bool is_new, bool mismatch) {
  const struct call *call = port->call;
  int count = 0;
  pthread_mutex_lock(&reports);
  for (int rank = 0; rank < call->size; rank++)
    if (mismatch || !has_arrived(call, rank)) port->awaited[count++] = call->members[rank];
  if (!count) port->awaited[count++] = member;
  port->stall = (struct stall){is_new ? ++stalls_reported : port->stall.serial, mismatch,
                               port->description->data, port->description->size, port->awaited,
                               count};
  pthread_mutex_unlock(&reports);
}

static bool gives_up(void *port, int member, bool first) {
  report(port, member, first, false);
  return failed;
}

/* XLA maps a large result afresh for every run, and faulting it in page by page takes longer than
 * the collective. NumPy gives the same advice for its own arrays. */
static void prefer_huge_pages(char *data, size_t bytes) {
  uintptr_t huge = (uintptr_t)1 << 21, start = ((uintptr_t)data + huge - 1) & -huge;
  if (bytes >= 2 * huge)
    madvise((void *)start, ((uintptr_t)data + bytes - start) & -huge, MADV_HUGEPAGE);
}

static enum status run_all_reduce(const struct call *call, const struct plan *plan,
                                  struct ffi_buffer **ins, struct ffi_buffer **outs) {
  enum { BATCH = 256 };
  struct operand operands[BATCH];
  enum status status = DONE;
  for (int64_t first = 0; status == DONE && first < plan->operands; first += BATCH) {
    int count = smaller(plan->operands - first, BATCH);
    size_t end = 0;
    for (int i = 0; i < count; i++) {
      end += plan->bytes[first + i];
      operands[i] = (struct operand){ins[first + i]->data, outs[first + i]->data, end};
      prefer_huge_pages(operands[i].out, plan->bytes[first + i]);
    }
    status = all_reduce(call, &kernels[plan->kernel], operands, count);
  }
  return status;
}

/* The spans of `count` equal parts of a buffer. */
static struct span *cut(struct span *spans, char *data, size_t each, int count) {
  for (int i = 0; i < count; i++) spans[i] = (struct span){data + i * each, each};
  return spans;
}

static enum status run(const struct call *call, const struct plan *plan, int64_t source,
                       struct ffi_buffer **ins, struct ffi_buffer **outs) {
  int size = call->size;
  struct span from[size], to[size];
  if (plan->kind == ALL_REDUCE) return run_all_reduce(call, plan, ins, outs);
  if (plan->kind == BARRIER) return all_gather(call, (struct span){0}, memset(to, 0, sizeof to), 0);
  if (plan->kind == ALL_TO_ALL && plan->operands > 1) {
    for (int rank = 0; rank < size; rank++) {
      from[rank] = (struct span){ins[rank]->data, plan->bytes[0]};
      to[rank] = (struct span){outs[rank]->data, plan->bytes[0]};
      prefer_huge_pages(to[rank].data, to[rank].bytes);
    }
    return all_to_all(call, from, to, plan->bytes[0]);
  }
  enum status status = DONE;
  for (int64_t i = 0; status == DONE && i < plan->operands; i++) {
    struct span in = {ins[i]->data, plan->bytes[i]};
    char *out = outs[i]->data;
    size_t share = in.bytes / size;
    if (plan->kind == REDUCE_SCATTER) {
      prefer_huge_pages(out, share);
      status = reduce_scatter(call, &kernels[plan->kernel], cut(from, in.data, share, size), out);
    } else if (plan->kind == ALL_GATHER) {
      prefer_huge_pages(out, in.bytes * size);
      status = all_gather(call, in, cut(to, out, in.bytes, size), in.bytes);
    } else if (plan->kind == ALL_TO_ALL) {
      prefer_huge_pages(out, in.bytes);
      status = all_to_all(call, cut(from, in.data, share, size), cut(to, out, share, size), share);
    } else {
      prefer_huge_pages(out, in.bytes);
      memset(to, 0, sizeof to);
      if (source >= 0) to[source] = (struct span){out, in.bytes};
      else if (in.bytes) memset(out, 0, in.bytes);
      status = all_gather(call, in, to, in.bytes);
    }
  }
  return status;
}

/* Runs this device's part. False if the world has failed, or is not the plan's. */
static bool take_part(const struct ffi_frame *frame, const struct plan *plan,
                      const struct entry *group, int size, int rank) {
  int local = group[rank].member - world.first;
  if (failed || !world.ports || local < 0 || local >= world.count) return false;
  int members[size];
  for (int i = 0; i < size; i++)
    if ((members[i] = group[i].member) >= world.members) return false;
  struct port *port = &world.ports[plan->channel * world.count + local];
  struct call call = {port->endpoint, members, size, rank, plan->fingerprint,
                      {world.oversubscribed, gives_up, port}};
  pthread_mutex_lock(&port->in_use);
  port->call = &call;
  port->description = frame->attributes.values[0];
  enum status status =
      failed ? ABORTED
             : run(&call, plan, group[rank].source, frame->operands.items, frame->results.items);
  if (status == MISMATCH) {
    report(port, 0, true, true);
    while (!failed) usleep(10000);
  }
  if (port->stall.serial) {
    pthread_mutex_lock(&reports);
    port->stall.serial = 0;
    pthread_mutex_unlock(&reports);
  }
  pthread_mutex_unlock(&port->in_use);
  return status == DONE;
}

static bool execute(const struct ffi_frame *frame, const struct ffi_array *words, int device) {
  const struct plan *plan = (const struct plan *)words->data;
  const int64_t *at = plan->bytes + plan->operands;
  for (; at < words->data + words->size; at += 1 + 3 * *at) {
    const struct entry *group = (const struct entry *)(at + 1);
    for (int rank = 0; rank < *at; rank++)
      if (group[rank].device == device) return take_part(frame, plan, group, *at, rank);
  }
  return false;
}

EXPORT void *rsdist_handler(struct ffi_frame *frame) {
  if (frame->extension && frame->extension->type == FFI_METADATA) {
    struct ffi_metadata *metadata = frame->extension->metadata;
    metadata->version.major = FFI_MAJOR, metadata->version.minor = FFI_MINOR;
    metadata->traits = 0;
    return NULL;
  }
  const struct ffi_array *words = frame->attributes.values[1];
  const struct plan *plan = (const struct plan *)words->data;
  if (plan->kind == ORDER) {
    if (plan->operands)
      memcpy(frame->results.items[0]->data, frame->operands.items[0]->data, plan->bytes[0]);
    return NULL;
  }
  struct ffi_device_request request = {sizeof request, NULL, frame->context, -1};
  void *error = frame->api->get_device(&request);
  if (error) return error;
  pthread_rwlock_rdlock(&lifetime);
  if (!execute(frame, words, request.device)) {
    const char *message = failed ? failure : "rsdist compiled this program for another job.";
    error = frame->api->create_error(
        &(struct ffi_error_request){sizeof(struct ffi_error_request), NULL, message, FFI_ABORTED});
  }
  pthread_rwlock_unlock(&lifetime);
  return error;
}
