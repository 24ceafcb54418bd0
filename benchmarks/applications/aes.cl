// AES-128 in ECB mode, one block for each work-item. A column is a little-endian word.
// `table` holds each byte's substitute s after MixColumns: the bytes 2s, s, s, 3s.

uint mixed(local const uint *t, uint a, uint b, uint c, uint d) {
    return t[a & 255] ^ rotate(t[b >> 8 & 255], 8u) ^ rotate(t[c >> 16 & 255], 16u) ^ rotate(t[d >> 24], 24u);
}

uint plain(local const uint *t, uint a, uint b, uint c, uint d) {
    return (t[a & 255] >> 8 & 0xff) | (t[b >> 8 & 255] & 0xff00) | (t[c >> 16 & 255] & 0xff0000) |
           (t[d >> 24] << 8 & 0xff000000);
}

#define ROUND(f, t, s) \
    (uint4)(f(t, s.x, s.y, s.z, s.w), f(t, s.y, s.z, s.w, s.x), f(t, s.z, s.w, s.x, s.y), f(t, s.w, s.x, s.y, s.z))

kernel void aes(global uint4 *cipher, global const uint4 *text, constant uint4 *keys, global const uint *table) {
    local uint t[256];
    for (int k = get_local_id(0); k < 256; k += get_local_size(0)) t[k] = table[k];
    barrier(CLK_LOCAL_MEM_FENCE);
    uint4 state = text[get_global_id(0)] ^ keys[0];
    for (int round = 1; round < 10; round++) state = ROUND(mixed, t, state) ^ keys[round];
    cipher[get_global_id(0)] = ROUND(plain, t, state) ^ keys[10];
}
