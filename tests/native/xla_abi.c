/* Compiles only if xla_abi.h agrees with the header of the installed jaxlib. */
#include "xla_abi.h"

#include "xla/ffi/api/c_api.h"

#define SAME(ours, field, theirs, their_field)                                             \
  _Static_assert(offsetof(struct ours, field) == offsetof(theirs, their_field) &&          \
                     sizeof(((struct ours *)0)->field) == sizeof(((theirs *)0)->their_field), \
                 #ours "." #field)

_Static_assert(FFI_MAJOR == XLA_FFI_API_MAJOR && FFI_MINOR <= XLA_FFI_API_MINOR, "the version");
_Static_assert(FFI_METADATA == (int)XLA_FFI_Extension_Metadata, "the metadata extension");
_Static_assert(FFI_ABORTED == (int)XLA_FFI_Error_Code_ABORTED, "the error code");
SAME(ffi_metadata, version.major, XLA_FFI_Metadata, api_version.major_version);
SAME(ffi_metadata, version.minor, XLA_FFI_Metadata, api_version.minor_version);
SAME(ffi_metadata, traits, XLA_FFI_Metadata, traits);
SAME(ffi_extension, type, XLA_FFI_Metadata_Extension, extension_base.type);
SAME(ffi_extension, metadata, XLA_FFI_Metadata_Extension, metadata);
SAME(ffi_buffer, data, XLA_FFI_Buffer, data);
SAME(ffi_string, data, XLA_FFI_ByteSpan, ptr);
SAME(ffi_string, size, XLA_FFI_ByteSpan, len);
SAME(ffi_array, size, XLA_FFI_Array, size);
SAME(ffi_array, data, XLA_FFI_Array, data);
SAME(ffi_error_request, message, XLA_FFI_Error_Create_Args, message);
SAME(ffi_error_request, code, XLA_FFI_Error_Create_Args, errc);
SAME(ffi_device_request, context, XLA_FFI_DeviceOrdinal_Get_Args, ctx);
SAME(ffi_device_request, device, XLA_FFI_DeviceOrdinal_Get_Args, device_ordinal);
SAME(ffi_api, create_error, XLA_FFI_Api, XLA_FFI_Error_Create);
SAME(ffi_future_request, future, XLA_FFI_Future_Create_Args, future);
SAME(ffi_future_request, future, XLA_FFI_Future_SetAvailable_Args, future);
SAME(ffi_future_request, error, XLA_FFI_Future_SetError_Args, error);
SAME(ffi_api, create_future, XLA_FFI_Api, XLA_FFI_Future_Create);
SAME(ffi_api, complete_future, XLA_FFI_Api, XLA_FFI_Future_SetAvailable);
SAME(ffi_api, fail_future, XLA_FFI_Api, XLA_FFI_Future_SetError);
SAME(ffi_frame, future, XLA_FFI_CallFrame, future);
SAME(ffi_api, get_device, XLA_FFI_Api, XLA_FFI_DeviceOrdinal_Get);
SAME(ffi_frame, extension, XLA_FFI_CallFrame, extension_start);
SAME(ffi_frame, api, XLA_FFI_CallFrame, api);
SAME(ffi_frame, context, XLA_FFI_CallFrame, ctx);
SAME(ffi_frame, operands.items, XLA_FFI_CallFrame, args.args);
SAME(ffi_frame, results.items, XLA_FFI_CallFrame, rets.rets);
SAME(ffi_frame, attributes.values, XLA_FFI_CallFrame, attrs.attrs);
