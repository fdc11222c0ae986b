/* The handler that XLA calls in place of a collective, and around one that stays on Gloo. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "network.h"
#include "plan.h"
#include "world.h"
#include "xla_abi.h"

#define FOREIGN "rsdist compiled this program for the devices of another job."

/* One device's part in one collective. */
struct task {
  const struct ffi_api *api;
  const struct plan *plan;
  const int64_t *group;
  struct span description;
  char **ins, **outs;
  struct call call;
  struct port *port;
  bool holds_port;
  int abandoned;       /* The programs before this one that did not reach their last call. */
  uint32_t first_step; /* The `progress` within it. */
  void *future;        /* Once the task has moved to a thread of its own. */
};

/* `member` is the one of this machine that the call waits for, if all seem to have come. */
static void report(struct task *task, enum stall_state state, int member, bool is_new) {
  const struct call *call = &task->call;
  int awaited[call->size], count = 0;
  for (int rank = 0; rank < call->size; rank++) {
    bool is_absent = state != WAITING || !(task->plan->kind == MEET
                                               ? has_announced(call, task->plan->channel, rank)
                                               : has_arrived(call, rank));
    if (is_absent) awaited[count++] = entry(task->plan, task->group, rank)->member;
  }
  if (!count) awaited[count++] = member + first_on_machine();
  struct stall stall = {0, state, task->abandoned, task->description, awaited, count};
  report_stall(task->port, &stall, is_new);
}

/* A call that stalls in its first step must give XLA its thread back: the late rank may be waiting
 * for another program, which needs that thread. After that step all members are running. */
static bool gives_up(void *context, int member, bool first) {
  struct task *task = context;
  if (!task->future && (task->plan->kind == MEET || progress(&task->call) == task->first_step))
    return true;
  report(task, WAITING, member, first);
  return world_failure();
}

static enum status attempt(struct task *task) {
  const struct plan *plan = task->plan;
  if (!task->holds_port) {
    if (!task->future && sem_trywait(&task->port->vacant)) return ABORTED;
    while (task->future && sem_wait(&task->port->vacant)) continue;
    task->holds_port = true;
    task->first_step = progress(&task->call) + 1;
    if (plan->kind == MEET) announce(&task->call, plan->channel);
  }
  task->call.waiter = (struct waiter){task->port->oversubscribed, gives_up, task};
  if (world_failure()) return ABORTED;
  uint64_t start = now(), bytes = 0;
  for (int64_t i = 0; i < plan->operands; i++) bytes += plan->bytes[i];
  enum status status = plan->kind == MEET
                           ? meet(&task->call, plan->channel)
                           : run_plan(&task->call, plan, task->group, task->ins, task->outs);
  count_call(&compiled_tallies[plan->kind], &task->call, status, start, bytes);
  return status;
}

/* Returns XLA's error, or NULL. */
static void *conclude(struct task *task, enum status status, const char *why_else) {
  if (status == MISMATCH) {
    report(task, DISAGREEING, 0, true);
    while (!world_failure()) usleep(10000);
  }
  struct ffi_error_request request = {sizeof request, NULL, world_failure(), FFI_ABORTED};
  if (!request.message) request.message = why_else;
  void *error = status == DONE ? NULL : task->api->create_error(&request);
  if (task->holds_port) clear_stall(task->port), sem_post(&task->port->vacant);
  leave_world();
  return error;
}

static void settle(const struct ffi_api *api, void *future, void *error) {
  struct ffi_future_request request = {sizeof request, NULL, future, error};
  (error ? api->fail_future : api->complete_future)(&request);
}

static void *resume(void *context) {
  struct task task = *(struct task *)context;
  void *error = conclude(&task, attempt(&task), "");
  free(context);
  settle(task.api, task.future, error);
  return NULL;
}

static void *stash(char **end, const void *data, size_t bytes) {
  *end += bytes;
  return memcpy(*end - bytes, data, bytes);
}

/* The plan and the description belong to the executable. The rest is copied off the stack. */
static bool defer(struct task *task, struct ffi_frame *frame) {
  size_t ins = frame->operands.count * sizeof(char *), outs = frame->results.count * sizeof(char *);
  size_t members = task->call.size * sizeof(int);
  struct ffi_future_request request = {sizeof request, NULL, NULL, NULL};
  char *memory = malloc(sizeof *task + ins + outs + members);
  if (!memory || task->api->create_future(&request)) return free(memory), false;
  frame->future = request.future;
  struct task *copy = stash(&memory, task, sizeof *task);
  copy->ins = stash(&memory, task->ins, ins);
  copy->outs = stash(&memory, task->outs, outs);
  copy->call.members = stash(&memory, task->call.members, members);
  copy->future = request.future;
  pthread_t thread;
  if (pthread_create(&thread, NULL, resume, copy)) resume(copy);
  else pthread_detach(thread);
  return true;
}

/* If a step raises on some ranks, the others would take their next step for it. So each port counts
 * the programs that have started and not reached their last call, and the ranks compare that. */
static int count_abandoned(struct port *port, const struct plan *plan) {
  if (plan->kind == START) {
    if (atomic_exchange(&port->mesh, plan->mesh) != plan->mesh) port->unfinished = 0;
    port->unfinished++;
  }
  if (port->mesh != plan->mesh) return 0;
  int abandoned = port->unfinished - plan->started;
  if (plan->is_last) port->unfinished = 0;
  return abandoned;
}

static void *take_part(struct ffi_frame *frame, const struct plan *plan, const int64_t *group,
                       int rank) {
  int size = *group, members[size];
  char *ins[frame->operands.count + 1], *outs[frame->results.count + 1];
  for (int i = 0; i < size; i++) members[i] = entry(plan, group, i)->member;
  for (int i = 0; i < frame->operands.count; i++) ins[i] = frame->operands.items[i]->data;
  for (int i = 0; i < frame->results.count; i++) outs[i] = frame->results.items[i]->data;
  const struct ffi_string *call = frame->attributes.values[0];
  struct task task = {frame->api, plan, group, {(char *)call->data, call->size}, ins, outs,
                      .port = enter_world(plan->channel, members, size, rank, plan->kind < MEET)};
  if (!task.port) return conclude(&task, ABORTED, FOREIGN);
  task.abandoned = count_abandoned(task.port, plan);
  task.call = (struct call){task.port->endpoint, members, size, rank,
                            .fingerprint = plan->fingerprint + task.abandoned};
  if (plan->kind == ENTER_GLOO) report(&task, ON_GLOO, 0, true);
  if (plan->kind == LEAVE_GLOO) clear_stall(task.port);
  enum status status = plan->kind > MEET ? DONE : attempt(&task);
  if (status == ABORTED && !world_failure()) {
    if (defer(&task, frame)) return NULL;
    fail_world("rsdist.DistError: a compiled step ran out of memory.");
  }
  return conclude(&task, status, "");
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
  if (plan->kind == ORDER) return NULL;
  for (int i = 0; plan->kind == ENTER_GLOO && i < plan->operands; i++) {
    char *in = frame->operands.items[i]->data, *out = frame->results.items[i]->data;
    if (in != out) memcpy(out, in, plan->bytes[i]);
  }
  struct ffi_device_request request = {sizeof request, NULL, frame->context, -1};
  void *error = frame->api->get_device(&request);
  if (error) return error;
  for (const int64_t *group = plan->bytes + plan->operands; group < words->data + words->size;
       group = &entry(plan, group, *group)->device)
    for (int rank = 0; rank < *group; rank++)
      if (entry(plan, group, rank)->device == request.device)
        return take_part(frame, plan, group, rank);
  return frame->api->create_error(
      &(struct ffi_error_request){sizeof(struct ffi_error_request), NULL, FOREIGN, FFI_ABORTED});
}
