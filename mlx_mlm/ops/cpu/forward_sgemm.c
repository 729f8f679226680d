/* MLX calls cblas_sgemm; scipy-openblas32 exports it under another name. blas.py sets this pointer to it. */
void (*mlx_mlm_sgemm)(int, int, int, int, int, int, float, const float*, int, const float*, int, float, float*, int);

void cblas_sgemm(int order, int transpose_a, int transpose_b, int m, int n, int k, float alpha, const float* a, int lda,
                 const float* b, int ldb, float beta, float* c, int ldc) {
  mlx_mlm_sgemm(order, transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}
