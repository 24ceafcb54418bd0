// Fractal gradient noise in the plane. `shuffle` holds a permutation of 0 to 255, twice.

float slope(uchar hash, float x, float y) { return (hash & 1 ? -x : x) + (hash & 2 ? -y : y); }

float fade(float t) { return t * t * t * (t * (t * 6 - 15) + 10); }

kernel void perlin_noise(global float *image, global const uchar *shuffle, int width, int octaves, float scale) {
    int column = get_global_id(0), row = get_global_id(1);
    float sum = 0, amplitude = 1;
    for (int octave = 0; octave < octaves; octave++, scale *= 2, amplitude *= 0.5f) {
        float x = column * scale, y = row * scale;
        int i = (int)x & 255, j = (int)y & 255;
        x -= floor(x);
        y -= floor(y);
        int left = shuffle[i] + j, right = shuffle[i + 1] + j;
        float below = mix(slope(shuffle[left], x, y), slope(shuffle[right], x - 1, y), fade(x));
        float above = mix(slope(shuffle[left + 1], x, y - 1), slope(shuffle[right + 1], x - 1, y - 1), fade(x));
        sum += amplitude * mix(below, above, fade(y));
    }
    image[row * width + column] = sum;
}
