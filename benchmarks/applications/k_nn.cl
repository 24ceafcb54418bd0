// The four known points that lie nearest to each query, the nearest first.

kernel void k_nn(global int4 *nearest, global const float4 *queries, global const float4 *points, int count, int known) {
    int query = get_global_id(0);
    if (query >= count) return;
    float4 here = queries[query], least = INFINITY;
    int4 found = 0;
    for (int point = 0; point < known; point++) {
        float4 apart = here - points[point];
        float squared = dot(apart, apart);
        if (squared < least.w) {
            int4 moves = squared < least, follows = (int4)(0, moves.xyz);
            found = select(found, select((int4)point, found.xxyz, follows), moves);
            least = select(least, select((float4)squared, least.xxyz, follows), moves);
        }
    }
    nearest[query] = found;
}
