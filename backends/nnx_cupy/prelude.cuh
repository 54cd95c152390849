// What every generated module starts with. Integer results and NaN follow NumPy.

typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned uint32;
typedef unsigned long long uint64;

#define INLINE static __device__ __forceinline__

template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }

template <class T> INLINE T floor_divide(T a, T b) {
    if (b == 0) return 0;
    if (T(-1) < T(1) && b == T(-1)) return T(0 - uint64(a));  // the least value would overflow
    return T(a / b - (a % b != 0 && (a < T(1)) != (b < T(1))));
}

template <class T> INLINE T floor_remainder(T a, T b) {
    return b == 0 ? T(0) : T(uint64(a) - uint64(floor_divide(a, b)) * uint64(b));
}

template <class T> INLINE T shift_left(T a, T b) {
    return uint64(b) < 8 * sizeof(T) ? T(uint64(a) << b) : T(0);
}

template <class T> INLINE T shift_right(T a, T b) {
    return uint64(b) < 8 * sizeof(T) ? T(a >> b) : T(a >> (8 * sizeof(T) - 1) >> 1);
}

static __shared__ uint64 exchange[THREADS];

// Combines `value` over LANES threads that lie STEP apart, and gives each of them the result.
// Both numbers are powers of two, and every thread of the block must make the call.
template <int LANES, int STEP, class T, class Combine> INLINE T across(T value, Combine combine) {
    constexpr int SPAN = LANES * STEP, FAR = STEP > 32 ? STEP : 32;
    for (int near = STEP; near < SPAN && near < 32; near *= 2)
        value = combine(value, T(__shfl_xor_sync(0xffffffffu, +value, near)));
    if constexpr (SPAN > FAR) {  // the rest are in other warps
        T* partial = reinterpret_cast<T*>(exchange);
        partial[threadIdx.x] = value;
        __syncthreads();  // all have written
        const int first = threadIdx.x & ~(SPAN - FAR);
        value = partial[first];
        for (int far = FAR; far < SPAN; far += FAR) value = combine(value, partial[first + far]);
        __syncthreads();  // all have read
    }
    return value;
}

template <class T> INLINE void atomic_add(T* place, T value) { atomicAdd(place, value); }

INLINE void atomic_add(int64* place, int64 value) {  // CUDA has only the unsigned form
    atomicAdd(reinterpret_cast<uint64*>(place), uint64(value));
}

INLINE uint32 bits_of(float value) { return __float_as_uint(value); }
INLINE uint64 bits_of(double value) { return __double_as_longlong(value); }
INLINE uint64 bits_of(int64 value) { return value; }

// Numbers that are not negative have the same order as their bits.
template <class T> INLINE void atomic_maximum(T* place, T value) {
    using Bits = decltype(bits_of(value));
    if (value > 0) atomicMax(reinterpret_cast<Bits*>(place), bits_of(value));
}

INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double multiply_add(double a, double b, double c) { return fma(a, b, c); }

// DEPTH terms of WIDTH rows of a left operand, or columns of a right one. Threads fetch them into
// registers in the order of memory, BY_TERMS or not, and later put them in shared memory.
template <class T, int WIDTH, int DEPTH, bool BY_TERMS> struct Panel {
    static constexpr int PITCH = WIDTH | 1;  // odd, so that either order meets every bank
    static constexpr int SIZE = WIDTH * DEPTH, SHARE = (SIZE + THREADS - 1) / THREADS;
    T* shared;
    T fetched[SHARE];

    INLINE uint32 line_of(uint32 n) { return BY_TERMS ? n / DEPTH : n % WIDTH; }
    INLINE uint32 term_of(uint32 n) { return BY_TERMS ? n % DEPTH : n / WIDTH; }

    __device__ __forceinline__ T& at(uint32 line, uint32 term) { return shared[term * PITCH + line]; }

    template <class Load, class Index>
    __device__ __forceinline__ void fetch(Load load, Index first_line, Index first_term) {
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            const uint32 n = i * THREADS + threadIdx.x;
            if (n < SIZE) fetched[i] = load(first_line + line_of(n), first_term + term_of(n));
        }
    }

    __device__ __forceinline__ void publish() {
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            const uint32 n = i * THREADS + threadIdx.x;
            if (n < SIZE) at(line_of(n), term_of(n)) = fetched[i];
        }
    }
};

// Works out ROWS by COLUMNS sums of a product, from row `top` and column `side`, and hands each to
// `finish`. A thread holds DOWN by ACROSS sums. If that leaves threads over, they form lanes that
// share out the terms, and the lanes' sums are added in a fixed order. Loads give 0 past an end.
//
// If each thread holds all the rows, no two need the same element of the right operand. That can
// then skip shared memory, and each thread loads DIRECT of its own terms at a time.
template <class T, class Index, int ROWS, int COLUMNS, int DEPTH, int DOWN, int ACROSS, int DIRECT,
          bool LEFT_BY_TERMS, bool RIGHT_BY_TERMS, class Left, class Right, class Finish>
INLINE void multiply_tile(char* memory, Index top, Index side, Index terms,
                          Left load_left, Right load_right, Finish finish) {
    constexpr int HEIGHT = ROWS / DOWN, WIDTH = COLUMNS / ACROSS, LANES = THREADS / (HEIGHT * WIDTH);
    constexpr bool LANES_ADJACENT = DIRECT && RIGHT_BY_TERMS;
    const uint32 lane = LANES_ADJACENT ? threadIdx.x % LANES : threadIdx.x / (HEIGHT * WIDTH);
    const uint32 place = LANES_ADJACENT ? threadIdx.x / LANES : threadIdx.x % (HEIGHT * WIDTH);
    const uint32 row = place / WIDTH, column = place % WIDTH;
    T* const shared = reinterpret_cast<T*>(memory);
    Panel<T, ROWS, DEPTH, LEFT_BY_TERMS> left{shared};
    Panel<T, DIRECT ? 1 : COLUMNS, DEPTH, RIGHT_BY_TERMS> right{shared + left.PITCH * DEPTH};

    T sums[DOWN][ACROSS] = {};
    // The next panels are on their way from global memory while these are multiplied.
#pragma unroll 1
    for (Index next = 0; next < terms + DEPTH; next += DEPTH) {
        if (next < terms) {
            left.fetch(load_left, top, next);
            if constexpr (!DIRECT) right.fetch(load_right, side, next);
        }
        if (next > 0) {
            constexpr int STEPS = DIRECT ? DIRECT : DEPTH / LANES % 4 == 0 ? 4 : 1;
#pragma unroll 1
            for (uint32 first = lane; first < DEPTH; first += STEPS * LANES) {
                T factors[STEPS][ACROSS];
#pragma unroll
                for (int n = 0; n < STEPS * ACROSS; n++) {
                    const uint32 term = first + n / ACROSS * LANES, line = column + n % ACROSS * WIDTH;
                    factors[n / ACROSS][n % ACROSS] =
                        DIRECT ? load_right(side + line, next - DEPTH + term) : right.at(line, term);
                }
#pragma unroll
                for (int n = 0; n < STEPS * DOWN; n++) {
                    const int step = n / DOWN, i = n % DOWN;
                    const T factor = left.at(row + i * HEIGHT, first + step * LANES);
#pragma unroll
                    for (int j = 0; j < ACROSS; j++)
                        sums[i][j] = multiply_add(factor, factors[step][j], sums[i][j]);
                }
            }
            __syncthreads();  // the panels have been read
        }
        if (next < terms) {
            left.publish();
            if constexpr (!DIRECT) right.publish();
            __syncthreads();  // the panels have been written
        }
    }

    constexpr int LANE_PITCH = ROWS * COLUMNS + 32 / LANES;  // so that lanes use different banks
#pragma unroll
    for (int n = 0; n < DOWN * ACROSS; n++) {
        const int i = n / ACROSS, j = n % ACROSS;
        shared[lane * LANE_PITCH + (row + i * HEIGHT) * COLUMNS + column + j * WIDTH] = sums[i][j];
    }
    __syncthreads();  // the sums have been written
#pragma unroll 1
    for (uint32 n = threadIdx.x; n < ROWS * COLUMNS; n += THREADS) {
        T sum = shared[n];
        for (int other = 1; other < LANES; other++) sum += shared[other * LANE_PITCH + n];
        finish(top + n / COLUMNS, side + n % COLUMNS, sum);
    }
    __syncthreads();  // the sums have been read
}
