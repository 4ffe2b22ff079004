/* ANYWHERE marks a function that the host and the kernels share. */
#ifndef IDEM_KERNELS_ARGS_ANYWHERE_H
#define IDEM_KERNELS_ARGS_ANYWHERE_H

#ifdef __CUDACC__
#define ANYWHERE static __host__ __device__ __forceinline__
#elif defined __AMDGCN__
#define ANYWHERE static inline __attribute__((device, always_inline))
#else
#define ANYWHERE static inline
#endif

#endif
