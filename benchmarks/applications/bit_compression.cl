// Packs the low bits of four values into one word. Each value has a width of its own, of 1 to 8 bits.

kernel void bit_compression(global uint *packed, global const uint4 *values, global const uchar4 *widths, int words) {
    int i = get_global_id(0);
    if (i >= words) return;
    uint4 width = convert_uint4(widths[i]), low = values[i] & (((uint4)1 << width) - 1);
    packed[i] = low.x | (low.y | (low.z | low.w << width.z) << width.y) << width.x;
}
