// The part of the DLPack 1.x ABI that reading a tensor needs.
#pragma once

#include <stdint.h>

enum { DLPACK_MAJOR_VERSION = 1 };
enum { DLPACK_CPU = 1 };                                       // DLDeviceType
enum { DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4, DLPACK_BOOL = 6 }; // DLDataTypeCode

// DLTensor. Strides are in elements.
typedef struct {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} dlpack_tensor;

// DLPackExchangeAPI, which a tensor class publishes as __dlpack_c_exchange_api__.
typedef struct {
    uint32_t major_version, minor_version;
    void *previous_api;
    void *allocate_managed_tensor, *export_managed_tensor, *import_managed_tensor;
    // Returns 0, or sets an exception. The view lasts until Python code next runs.
    int (*view_tensor)(void *object, dlpack_tensor *view);
} dlpack_exchange_api;
