// The product of two square matrices, one element for each work-item.

kernel void matrix_multiply(global float *product, global const float *left, global const float *right, int n) {
    int column = get_global_id(0), row = get_global_id(1);
    float sum = 0;
    for (int k = 0; k < n; k++) sum += left[row * n + k] * right[k * n + column];
    product[row * n + column] = sum;
}
