/* The part of XLA's foreign function interface, version 0.3, that the handler uses.
 *
 * Declaring it here spares the build an installation of jaxlib. XLA only appends to these
 * structures, and a test compares them with the header of the installed jaxlib. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define FFI_HEAD      \
  size_t struct_size; \
  struct ffi_extension *extension

enum { FFI_MAJOR = 0, FFI_MINOR = 3, FFI_METADATA = 1, FFI_ABORTED = 10 };

struct ffi_metadata {
  size_t struct_size;
  struct { FFI_HEAD; int major, minor; } version;
  uint32_t traits;
};

struct ffi_extension {
  size_t struct_size;
  int type;
  struct ffi_extension *next;
  struct ffi_metadata *metadata; /* If `type` is FFI_METADATA. */
};

struct ffi_buffer { FFI_HEAD; int dtype; char *data; };
struct ffi_buffers { FFI_HEAD; int64_t count; int *types; struct ffi_buffer **items; };
struct ffi_string { const char *data; size_t size; };
struct ffi_array { int dtype; size_t size; const int64_t *data; };
struct ffi_attributes { FFI_HEAD; int64_t count; int *types; void **names, **values; };
struct ffi_error_request { FFI_HEAD; const char *message; int code; };
struct ffi_device_request { FFI_HEAD; void *context; int32_t device; };
struct ffi_future_request { FFI_HEAD; void *future, *error; };

struct ffi_api {
  FFI_HEAD;
  struct { FFI_HEAD; int major, minor; } version;
  void *internal;
  void *(*create_error)(struct ffi_error_request *);
  void *unused[12];
  void *(*create_future)(struct ffi_future_request *);
  void *(*complete_future)(struct ffi_future_request *);
  void *(*fail_future)(struct ffi_future_request *);
  void *get_run;
  void *(*get_device)(struct ffi_device_request *);
};

struct ffi_frame {
  FFI_HEAD;
  const struct ffi_api *api;
  void *context;
  int stage;
  struct ffi_buffers operands, results;
  struct ffi_attributes attributes; /* In the order of their names. */
  void *future;
};
