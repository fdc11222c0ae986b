#include "world.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "network.h"

static struct {
  struct port *ports;
  int channels, devices;
  struct range machine, process;
} world;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* For `world`, `failure` and stalls. */
static uint64_t stalls_reported;
static _Atomic int running;
static _Atomic bool failed = true;
static char failure[8192];
_Alignas(128) struct tally compiled_tallies[TALLY_KINDS];

static void free_ports(void) {
  for (int i = 0; world.ports && i < world.channels * world.process.count; i++) {
    free(world.ports[i].endpoint);
    free(world.ports[i].stall.awaited);
  }
  close_network();
  free(world.ports);
  world.ports = NULL;
}

/* A forked child shares the channels, and must not take the rank's part in them. */
static void fail_in_child(void) {
  strcpy(failure, "rsdist.DistError: this process is a fork of a rank, and cannot run its steps.");
  failed = true;
}

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, fail_in_child);
}

bool open_world(char *memory, int channels, const int *sockets, int devices, struct range machine,
                struct range process, bool oversubscribed) {
  pthread_mutex_lock(&lock);
  free_ports();
  world.channels = channels, world.devices = devices;
  world.machine = machine, world.process = process;
  int count = process.count, first = process.first - machine.first;
  bool opened = (world.ports = calloc(channels * count, sizeof *world.ports));
  for (int i = 0; opened && i < channels * count; i++) {
    struct port *port = &world.ports[i];
    char *channel = memory + i / count * channel_bytes(machine.count);
    sem_init(&port->vacant, 0, 1);
    port->oversubscribed = oversubscribed;
    opened = (port->endpoint = open_endpoint(channel, machine.count, first + i % count));
  }
  if (opened && machine.count < devices)
    opened = open_network(sockets, devices, process.first, count, channels);
  if (!opened) free_ports();
  failed = !opened;
  pthread_mutex_unlock(&lock);
  return opened;
}

void fail_world(const char *message) {
  pthread_mutex_lock(&lock);
  if (!failed) snprintf(failure, sizeof failure, "%s", message);
  failed = true;
  pthread_mutex_unlock(&lock);
}

const char *world_failure(void) { return failed ? failure : NULL; }

/* `rsdist status` samples this. */
EXPORT int rsdist_running_collectives(void) { return running; }

void close_world(void) {
  while (running) usleep(1000);
  pthread_mutex_lock(&lock);
  free_ports();
  pthread_mutex_unlock(&lock);
}

static bool is_within(int member, struct range range) {
  return member >= range.first && member < range.first + range.count;
}

struct port *enter_world(int channel, int *members, int size, int rank, bool in_shared_memory) {
  running++;
  if (failed || !is_within(members[rank], world.process)) return NULL;
  int index = channel * world.process.count + members[rank] - world.process.first;
  struct range range = in_shared_memory ? world.machine : (struct range){0, world.devices};
  for (int i = 0; i < size; i++) {
    if (!is_within(members[i], range)) return NULL;
    members[i] -= range.first;
  }
  return &world.ports[index];
}

void leave_world(void) { running--; }

int first_on_machine(void) { return world.machine.first; }

/* One block, at `awaited`, holds the description too. */
static bool duplicate(const struct stall *stall, struct stall *copy) {
  size_t bytes = stall->awaited_count * sizeof(int);
  char *memory = malloc(bytes + stall->description.bytes);
  if (!memory) return false;
  *copy = *stall;
  copy->awaited = memcpy(memory, stall->awaited, bytes);
  copy->description.data = memcpy(memory + bytes, stall->description.data, stall->description.bytes);
  return true;
}

void report_stall(struct port *port, const struct stall *stall, bool is_new) {
  pthread_mutex_lock(&lock);
  struct stall before = port->stall;
  if (duplicate(stall, &port->stall)) {
    port->stall.serial = is_new || !before.serial ? ++stalls_reported : before.serial;
    free(before.awaited);
  }
  pthread_mutex_unlock(&lock);
}

void clear_stall(struct port *port) {
  if (!port->stall.serial) return;
  pthread_mutex_lock(&lock);
  port->stall.serial = 0;
  pthread_mutex_unlock(&lock);
}

bool copy_stall(int port, struct stall *copy) {
  pthread_mutex_lock(&lock);
  bool found = world.ports && world.ports[port].stall.serial &&
               duplicate(&world.ports[port].stall, copy);
  pthread_mutex_unlock(&lock);
  return found;
}
