#include "backend/gpu/device/kernels.h"

#include "args/attention.h"
#include "args/draft.h"
#include "args/expert_cache.h"
#include "args/fp8.h"
#include "args/gdn.h"
#include "args/gemm.h"
#include "args/gemv.h"
#include "args/grouped.h"
#include "args/hc.h"
#include "args/kv_gather.h"
#include "args/qsa.h"
#include "args/quant.h"
#include "args/quant_wgmma.h"
#include "args/rowwise.h"
#include "args/sample.h"
#include "args/tower.h"

const struct kernel_info KERNEL_INFO[N_KERNELS] = {
#define DESCRIBE(file, name, args) [KERNEL_##name] = {#file, #name, sizeof(struct args)},
    EACH_KERNEL(DESCRIBE)
#undef DESCRIBE
};
