// The median of each 3 x 3 window: that of the rows' greatest low, middle middle and least high.

float middle(float a, float b, float c) { return fmax(fmin(a, b), fmin(fmax(a, b), c)); }

float3 sorted_row(global const float *row, int x, int width) {
    float a = row[max(x - 1, 0)], b = row[x], c = row[min(x + 1, width - 1)];
    return (float3)(fmin(fmin(a, b), c), middle(a, b, c), fmax(fmax(a, b), c));
}

kernel void median_filter(global float *filtered, global const float *image, int width, int height) {
    int x = get_global_id(0), y = get_global_id(1);
    float3 a = sorted_row(image + max(y - 1, 0) * width, x, width);
    float3 b = sorted_row(image + y * width, x, width);
    float3 c = sorted_row(image + min(y + 1, height - 1) * width, x, width);
    filtered[y * width + x] = middle(fmax(fmax(a.x, b.x), c.x), middle(a.y, b.y, c.y), fmin(fmin(a.z, b.z), c.z));
}
