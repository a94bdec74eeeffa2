// Stands in for libhccl.so. It is built against Huawei's header, so the types, sizes and constants are the real ones.
#include "third_party/hccl/inc/hccl/hccl.h"

extern "C" {

// Python fills these in.
int (*make_root)(char* root, size_t size);
int (*join)(uint32_t ranks, const char* root, size_t size, uint32_t rank, void** comm);
int (*leave)(void* comm);
int (*enqueue)(bool sum, void* send, void* receive, uint64_t count, const char* type, void* comm, void* stream);

static const char* name_of(HcclDataType type) {
    return type == HCCL_DATA_TYPE_FP16 ? "float16" : type == HCCL_DATA_TYPE_BFP16 ? "bfloat16" : "another";
}

HcclResult HcclGetRootInfo(HcclRootInfo* root) { return HcclResult(make_root(root->internal, sizeof *root)); }

HcclResult HcclCommInitRootInfo(uint32_t ranks, const HcclRootInfo* root, uint32_t rank, HcclComm* comm) {
    return HcclResult(join(ranks, root->internal, sizeof *root, rank, comm));
}

HcclResult HcclCommDestroy(HcclComm comm) { return HcclResult(leave(comm)); }

HcclResult HcclAllReduce(void* send, void* receive, uint64_t count, HcclDataType type, HcclReduceOp op, HcclComm comm,
                         aclrtStream stream) {
    if (op != HCCL_REDUCE_SUM) return HCCL_E_NOT_SUPPORT;
    return HcclResult(enqueue(true, send, receive, count, name_of(type), comm, stream));
}

HcclResult HcclAllGather(void* send, void* receive, uint64_t count, HcclDataType type, HcclComm comm,
                         aclrtStream stream) {
    return HcclResult(enqueue(false, send, receive, count, name_of(type), comm, stream));
}
}
