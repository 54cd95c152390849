// The part of CUDA C++ that generated kernels use, for a host compiler. Blocks run one at a time.
#pragma once

#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct Position { unsigned x; };
extern thread_local Position threadIdx, blockIdx;

constexpr int WARP = 32, MOST_THREADS = 1024;

// From fibers.cpp or threads.cpp. `launch` returns whether every thread came to its end.
extern "C" bool launch(void (*entry)(void**), void** args, int blocks, int threads);
void __syncthreads();
void sync_warp();

template <class T> T shuffle(T value, int mask) {
    static T lanes[MOST_THREADS];
    lanes[threadIdx.x] = value;
    sync_warp();
    value = lanes[threadIdx.x / WARP * WARP + (threadIdx.x ^ mask) % WARP];
    sync_warp();
    return value;
}
#define __shfl_xor_sync(members, value, mask) shuffle(value, mask)

template <class T> void atomicAdd(T* place, T value) {
    T old, sum;
    __atomic_load(place, &old, __ATOMIC_RELAXED);
    do sum = old + value;
    while (!__atomic_compare_exchange(place, &old, &sum, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}

template <class T> void atomicMax(T* place, T value) {
    T old = __atomic_load_n(place, __ATOMIC_RELAXED);
    while (old < value && !__atomic_compare_exchange_n(place, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
}

#define __uint_as_float(bits) __builtin_bit_cast(float, bits)
#define __float_as_uint(value) __builtin_bit_cast(unsigned, value)
#define __double_as_longlong(value) __builtin_bit_cast(long long, value)

// Declared here because <cmath> takes longer to compile than most modules do.
#define ONE(name) extern "C" float name##f(float) noexcept; extern "C" double name(double) noexcept;
#define TWO(name) extern "C" float name##f(float, float) noexcept; extern "C" double name(double, double) noexcept;
ONE(sqrt) ONE(exp) ONE(expm1) ONE(log) ONE(log1p) ONE(tanh) ONE(sin) ONE(cos) ONE(tan) ONE(asin)
ONE(acos) ONE(atan) ONE(sinh) ONE(cosh) ONE(floor) ONE(ceil) ONE(trunc) ONE(rint) ONE(fabs)
ONE(log2) ONE(log10) TWO(pow) TWO(atan2) TWO(copysign) TWO(fmod)
extern "C" float fmaf(float, float, float) noexcept;
extern "C" double fma(double, double, double) noexcept;

// An argument of a launch, which fits a pointer of any type.
struct Argument {
    void* address;
    template <class T> operator T*() const { return static_cast<T*>(address); }
};
