// A square filter over an image whose border has been padded for it.

kernel void convolution(global float *filtered, global const float *padded, constant float *weights, int width,
                        int taps) {
    int x = get_global_id(0), y = get_global_id(1), pitch = width + taps - 1;
    float sum = 0;
    for (int v = 0; v < taps; v++)
        for (int u = 0; u < taps; u++) sum += weights[v * taps + u] * padded[(y + v) * pitch + x + u];
    filtered[y * width + x] = sum;
}
