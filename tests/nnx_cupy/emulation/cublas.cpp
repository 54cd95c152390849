// The cuBLAS functions that nnx calls, as the manual defines them. NVIDIA's own header declares
// them, so their signatures and constants are the real ones.
#define __CUDA_FP16_H__  // NVIDIA's headers of half types need many more, and go unused here
#define __CUDA_BF16_H__
struct __half;
struct __nv_bfloat16;
#include <cuda_runtime_api.h>
#include <cublas_v2.h>

struct cublasContext {
    cudaStream_t stream;
    void* workspace;
};

struct Operand { const void* data; bool transposed; long long leading, stride; };
struct Product {
    int m, n, k, batch;
    Operand a, b, c;
    double alpha, beta;
    cudaDataType type;
    bool tf32;
};

// Set by the emulation, which calls `run_product` when the stream comes to the product.
extern "C" {
void (*enqueue)(cudaStream_t, const Product*, const void* a, const void* b, const void* c, const void* workspace);
bool (*starved)(const char* purpose);  // whether the driver has no memory for it
}

template <class T> static T& at(const Operand& x, int batch, long long row, long long column) {
    return ((T*)x.data)[batch * x.stride + (x.transposed ? column + row * x.leading : row + column * x.leading)];
}

template <class T> static void multiply(const Product& p) {
    auto input = [&](T x) -> double {  // TF32 keeps 10 bits of the mantissa
        return p.tf32 ? __builtin_bit_cast(float, __builtin_bit_cast(unsigned, float(x)) & ~0x1fffu) : x;
    };
    for (int batch = 0; batch < p.batch; batch++)
        for (int j = 0; j < p.n; j++)
            for (int i = 0; i < p.m; i++) {
                double sum = 0;
                for (int l = 0; l < p.k; l++) sum += input(at<T>(p.a, batch, i, l)) * input(at<T>(p.b, batch, l, j));
                T& c = at<T>(p.c, batch, i, j);
                c = T(p.alpha * sum + (p.beta ? p.beta * double(c) : 0));
            }
}

extern "C" void run_product(const Product* p) {
    (p->type == CUDA_R_64F ? multiply<double> : p->type == CUDA_R_32F ? multiply<float> : multiply<_Float16>)(*p);
}

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
    if (starved("handle")) return CUBLAS_STATUS_NOT_INITIALIZED;
    *handle = new cublasContext{};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
    *handle = {stream, nullptr};  // "unconditionally resets the workspace"
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t) {
    if (reinterpret_cast<size_t>(workspace) % 256) return CUBLAS_STATUS_INVALID_VALUE;
    handle->workspace = workspace;
    return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusString(cublasStatus_t status) {
    return status == CUBLAS_STATUS_INVALID_VALUE ? "an invalid value" : "not supported";
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n, int k,
    const void* alpha, const void* A, cudaDataType Atype, int lda, long long strideA,
    const void* B, cudaDataType Btype, int ldb, long long strideB, const void* beta,
    void* C, cudaDataType Ctype, int ldc, long long strideC, int batchCount,
    cublasComputeType_t computeType, cublasGemmAlgo_t algo) {
    const bool ta = transa == CUBLAS_OP_T, tb = transb == CUBLAS_OP_T;
    if ((!ta && transa != CUBLAS_OP_N) || (!tb && transb != CUBLAS_OP_N) || m < 1 || n < 1 || k < 1 ||
        batchCount < 1 || lda < (ta ? k : m) || ldb < (tb ? n : k) || ldc < m)
        return CUBLAS_STATUS_INVALID_VALUE;
    if (batchCount > 65535) return CUBLAS_STATUS_NOT_SUPPORTED;  // as the real one may
    const bool wide = computeType == CUBLAS_COMPUTE_64F, tf32 = computeType == CUBLAS_COMPUTE_32F_FAST_TF32;
    const bool listed = wide   ? Atype == CUDA_R_64F
                        : tf32 ? Atype == CUDA_R_32F
                               : computeType == CUBLAS_COMPUTE_32F && (Atype == CUDA_R_32F || Atype == CUDA_R_16F);
    // Without a workspace the real library may allocate, which nnx promises not to do.
    if (!listed || Btype != Atype || Ctype != Atype || algo != CUBLAS_GEMM_DEFAULT || !handle->workspace)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    // Each layout has a kernel of its own, which is loaded on its first use.
    if (starved(tb ? "transposed product" : "product")) return CUBLAS_STATUS_ALLOC_FAILED;
    auto scalar = [&](const void* x) { return wide ? *(const double*)x : *(const float*)x; };
    auto product = new Product{m, n, k, batchCount, {A, ta, lda, strideA}, {B, tb, ldb, strideB},
                               {C, false, ldc, strideC}, scalar(alpha), scalar(beta), Atype, tf32};
    enqueue(handle->stream, product, A, B, C, handle->workspace);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(
    cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n, int k,
    const void* alpha, const void* A, cudaDataType Atype, int lda, const void* B, cudaDataType Btype, int ldb,
    const void* beta, void* C, cudaDataType Ctype, int ldc, cublasComputeType_t computeType, cublasGemmAlgo_t algo) {
    return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B, Btype, ldb, 0,
                                      beta, C, Ctype, ldc, 0, 1, computeType, algo);
}
