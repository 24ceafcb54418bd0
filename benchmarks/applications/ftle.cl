// The finite-time Lyapunov exponent of a flow map in the plane: how fast neighbouring particles part.

kernel void ftle(global float *exponents, global const float2 *flow, int width, int height, float time) {
    int x = get_global_id(0), y = get_global_id(1), i = y * width + x;
    float exponent = 0;
    if (x > 0 && x < width - 1 && y > 0 && y < height - 1) {
        float2 along = 0.5f * (flow[i + 1] - flow[i - 1]), across = 0.5f * (flow[i + width] - flow[i - width]);
        float a = dot(along, along), b = dot(along, across), c = dot(across, across);
        float stretch = 0.5f * (a + c + sqrt((a - c) * (a - c) + 4 * b * b));
        exponent = log(stretch) / (2 * time);
    }
    exponents[i] = exponent;
}
